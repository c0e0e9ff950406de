"""Picks the storage for a location."""

import json
from functools import cache
from typing import Any

from batchgen.spec.paths import is_local
from batchgen.storage.base import Storage
from batchgen.storage.disk import Disk


def storage_for(url: str, options: dict[str, Any]) -> Storage:
    if is_local(url):
        return Disk()
    return _bucket(url.partition("://")[0], json.dumps(options, sort_keys=True))


@cache
def _bucket(scheme: str, options: str) -> Storage:
    from batchgen.storage.bucket import Bucket

    return Bucket(scheme, json.loads(options))
