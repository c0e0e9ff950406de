"""Stores files on GCS, through its JSON API.

gcsfs's default class also speaks gRPC, which only zonal buckets need and no emulator offers.
"""

from functools import cached_property
from typing import Any

from gcsfs.core import GCSFileSystem
from gcsfs.retry import GenerationMismatchError
from google.auth.exceptions import RefreshError

from batchgen.storage.bucket import Bucket


class _TriedOnce(GCSFileSystem):  # type: ignore[misc]
    """gcsfs fixes its six tries when it is imported, so no setting changes them."""

    _request = GCSFileSystem._request.__wrapped__


class Gcs(Bucket):
    scheme = "gs"

    def filesystem(self) -> Any:
        return GCSFileSystem(**self._options)

    def replace(self, url: str, data: bytes, version: str) -> bool:
        return self._write(url, data, if_generation_match=int(version))

    def _connect(self) -> Any:
        return _TriedOnce(**self._options)

    @cached_property
    def _as_stored(self) -> Any:
        """Leaves an object with `Content-Encoding: gzip` packed, so that its ranges hold."""
        session = self._options.get("session_kwargs", {}) | {"auto_decompress": False}
        return _TriedOnce(**self._options | {"session_kwargs": session})

    def _fetch(self, url: str, span: dict[str, Any]) -> bytes:
        return bytes(self._as_stored.cat_file(url, **span))

    def _is_conflict(self, error: Exception) -> bool:
        is_mismatch = isinstance(error, FileExistsError | GenerationMismatchError)
        return is_mismatch or getattr(error, "code", None) == 412

    def _is_refusal(self, error: BaseException) -> bool:
        return (
            isinstance(error, PermissionError | RefreshError)
            or getattr(error, "code", None) in (401, 403)
            # gcsfs turns a 403 into a plain OSError, with neither a type nor a code.
            or (type(error) is OSError and str(error).startswith("Forbidden"))
        )
