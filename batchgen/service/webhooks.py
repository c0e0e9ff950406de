"""Tells the operator that a batch has ended, signed as Standard Webhooks lays down."""

import base64
import hmac
import json
import logging
import os
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

import tenacity

from batchgen import secrets
from batchgen.errors import UsageError
from batchgen.launch.webhook import WebhookError, post, webhook_of
from batchgen.service.documents import Batch
from batchgen.spec.job import Job

VARIABLE = "BATCHGEN_WEBHOOK_SECRET"
FIRST_PAUSE_S = 1.0
_MAX_TRIES = 7
_BASE64_PREFIX = "whsec_"

log = logging.getLogger(__name__)


class Webhooks:
    def __init__(self, models: Mapping[str, Job]) -> None:
        self._urls = {name: webhook_of(job) for name, job in models.items()}
        secret = os.environ.pop(VARIABLE, "").strip()
        paths = [urlsplit(url).path for url in self._urls.values() if url]
        secrets.remember([secret, *paths], secret=True)
        self._key = _signing_key(secret)
        if paths and not self._key:
            raise UsageError(
                f"A model file has `notify`, and {VARIABLE} holds no secret to sign with.\n"
                f'Make one with: export {VARIABLE}="whsec_$(openssl rand -base64 32)"'
            )

    def announce(self, batch: Batch) -> None:
        """A batch that names no served model goes to the first address."""
        first_url = next((url for url in self._urls.values() if url), None)
        url = self._urls.get(batch.model or "", first_url)
        if not url:
            return
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(_MAX_TRIES),
            wait=tenacity.wait_exponential(FIRST_PAUSE_S),
            reraise=True,
        )
        try:
            retrying(self._post, url, batch)
        except WebhookError as error:
            log.warning("The webhook was not told of %s: %s", batch.id, error)

    def _post(self, url: str, batch: Batch) -> None:
        id_ = batch.id.replace("batch_", "evt_")
        now = str(int(time.time()))
        event = {
            "id": id_,
            "object": "event",
            "type": f"batch.{batch.status}",
            "created_at": batch.reached[batch.status],
            "data": {"id": batch.id},
        }
        body = json.dumps(event).encode()
        signature = hmac.digest(self._key, f"{id_}.{now}.".encode() + body, "sha256")
        headers = {
            "webhook-id": id_,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        post(url, body, headers)


def _signing_key(secret: str) -> bytes:
    """Returns no bytes for a secret that is missing or cannot be decoded."""
    try:
        if secret.startswith(_BASE64_PREFIX):
            return base64.b64decode(secret.removeprefix(_BASE64_PREFIX), validate=True)
        return secret.encode()
    except ValueError:
        return b""
