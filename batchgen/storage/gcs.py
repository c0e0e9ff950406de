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
    """Unwraps gcsfs's retries. It fixes them at six on import, so no setting turns them off."""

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
    def _undecoded_fs(self) -> Any:
        """Leaves an object with `Content-Encoding: gzip` compressed, so that byte ranges work."""
        session = self._options.get("session_kwargs", {}) | {"auto_decompress": False}
        options = self._options | {"session_kwargs": session}
        return _TriedOnce(**options)

    def _fetch(self, url: str, span: dict[str, Any]) -> bytes:
        return bytes(self._undecoded_fs.cat_file(url, **span))

    def _try(self, operation: Callable[[], Value]) -> Value:
        """Looks for credentials again, since gcsfs stays anonymous if it found none at first."""
        try:
            return operation()
        except Exception as error:
            if _lacks_token(error) and self._options.get("token") is None:
                for system in (self._fs, self._undecoded_fs):
                    if system.credentials.credentials is None:
                        system.credentials.connect()
            raise

    def _is_transient(self, error: BaseException) -> bool:
        return _lacks_token(error) or super()._is_transient(error)

    def _is_conflict(self, error: Exception) -> bool:
        is_mismatch = isinstance(error, FileExistsError | GenerationMismatchError)
        return is_mismatch or getattr(error, "code", None) == 412

    def _is_access_denied(self, error: BaseException) -> bool:
        if isinstance(error, PermissionError | NonRetryableError) or _lacks_token(error):
            return True
        if getattr(error, "code", None) == 403:
            return True
        # gcsfs may turn a 403 into a plain OSError, with neither a type nor a code.
        return type(error) is OSError and str(error).startswith("Forbidden")


def _lacks_token(error: BaseException) -> bool:
    """A token that could not be refreshed shows as a RefreshError, or as a 401 from gcsfs."""
    return isinstance(error, RefreshError) or getattr(error, "code", None) == 401
