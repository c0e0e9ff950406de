"""Stores files on GCS, through its JSON API.

gcsfs's default class also speaks gRPC, which only zonal buckets need and no emulator offers.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from gcsfs.core import GCSFileSystem
from gcsfs.retry import GenerationMismatchError, NonRetryableError
from google.auth.exceptions import RefreshError

from batchgen.storage.base import Value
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

    def _try(self, operation: Callable[[], Value]) -> Value:
        """If gcsfs finds no credentials as it starts, it stays anonymous. So it looks again."""
        try:
            return operation()
        except Exception as error:
            if _lacks_token(error) and self._options.get("token") is None:
                for system in (self._fs, self._as_stored):
                    if system.credentials.credentials is None:
                        system.credentials.connect()
            raise

    def _is_transient(self, error: BaseException) -> bool:
        return _lacks_token(error) or super()._is_transient(error)

    def _is_conflict(self, error: Exception) -> bool:
        is_mismatch = isinstance(error, FileExistsError | GenerationMismatchError)
        return is_mismatch or getattr(error, "code", None) == 412

    def _is_refusal(self, error: BaseException) -> bool:
        return (
            isinstance(error, PermissionError | NonRetryableError)
            or _lacks_token(error)
            or getattr(error, "code", None) == 403
            # gcsfs turns a 403 into a plain OSError, with neither a type nor a code.
            or (type(error) is OSError and str(error).startswith("Forbidden"))
        )


def _lacks_token(error: BaseException) -> bool:
    """gcsfs also reports a refresh that failed as a 401."""
    return isinstance(error, RefreshError) or getattr(error, "code", None) == 401
