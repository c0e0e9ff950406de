"""Picks the storage for a location."""

import json
from functools import cache
from typing import Any

from batchgen.errors import missing_extra
from batchgen.spec.paths import HUB, is_local
from batchgen.storage import aws_keys
from batchgen.storage.base import Storage
from batchgen.storage.bucket import Bucket
from batchgen.storage.disk import Disk


def storage_for(url: str, options: dict[str, Any]) -> Storage:
    if url.startswith(HUB):
        from batchgen.storage.hub import Hub

        return Hub(options)
    return Disk() if is_local(url) else bucket_for(url, options)


def bucket_for(url: str, options: dict[str, Any]) -> Bucket:
    """Returns one shared client for each scheme and set of options."""
    scheme = url.partition("://")[0]
    if scheme != "s3":
        options = {
            name: value for name, value in options.items() if name != aws_keys.JOB_KEYS_OPTION
        }
    return _bucket(scheme, json.dumps(options, sort_keys=True))


@cache
def _bucket(scheme: str, options_json: str) -> Bucket:
    if scheme == "s3":
        from batchgen.storage.s3 import S3

        return S3(json.loads(options_json))
    try:
        from batchgen.storage.gcs import Gcs
    except ImportError:
        raise missing_extra("A gs:// path", "gcs") from None
    return Gcs(json.loads(options_json))
