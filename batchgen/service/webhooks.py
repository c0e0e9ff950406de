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
_TRIES = 7

log = logging.getLogger(__name__)


class Webhooks:
    def __init__(self, models: Mapping[str, Job]) -> None:
        self._urls = {name: webhook_of(job) for name, job in models.items()}
        given = os.environ.pop(VARIABLE, "").strip()
        paths = [urlsplit(url).path for url in self._urls.values() if url]
        secrets.remember([given, *paths], secret=True)
        try:
            is_encoded = given.startswith("whsec_")
            self._key = base64.b64decode(given[6:], validate=True) if is_encoded else given.encode()
        except ValueError:
            self._key = b""
        if paths and not self._key:
            raise UsageError(
                f"A model file has `notify`, and {VARIABLE} holds no secret to sign with.\n"
                f'Make one with: export {VARIABLE}="whsec_$(openssl rand -base64 32)"'
            )

    def announce(self, batch: Batch) -> None:
        """A batch that names no served model goes to the first address."""
        first = next(filter(None, self._urls.values()), None)
        if url := self._urls.get(batch.model or "", first):
            retrying = tenacity.Retrying(
                stop=tenacity.stop_after_attempt(_TRIES),
                wait=tenacity.wait_exponential(FIRST_PAUSE_S),
                reraise=True,
            )
            try:
                retrying(self._post, url, batch)
            except WebhookError as error:
                log.warning("The webhook was not told of %s: %s", batch.id, error)

    def _post(self, url: str, batch: Batch) -> None:
        id_, now = batch.id.replace("batch_", "evt_"), str(int(time.time()))
        event = {"id": id_, "object": "event", "type": f"batch.{batch.status}"}
        event_ = event | {"created_at": batch.reached[batch.status], "data": {"id": batch.id}}
        body = json.dumps(event_).encode()
        signature = hmac.digest(self._key, f"{id_}.{now}.".encode() + body, "sha256")
        headers = {
            "webhook-id": id_,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        post(url, body, headers)
