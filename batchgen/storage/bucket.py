"""Stores files on S3 and GCS, through fsspec, with bounded retries."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import tenacity
from botocore.exceptions import NoCredentialsError, ProfileNotFound

from batchgen.errors import AccessDeniedError, StorageError, UsageError, describe, missing_extra
from batchgen.storage.base import Entry, Value

PATIENCE_S = 60.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_PATIENCE_S = 8.0
# s3fs drops IfMatch from a multipart upload, so every write is a single PUT.
_ONE_REQUEST = 4 << 30
_S3_CONFIG = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 1}}


class Bucket:
    def __init__(self, scheme: str, options: dict[str, Any]) -> None:
        self._scheme = scheme
        self._patience = FIRST_CONTACT_PATIENCE_S
        if scheme == "s3":
            options = options | {"config_kwargs": _S3_CONFIG | options.get("config_kwargs", {})}
        try:
            self._fs = fsspec.filesystem(scheme, **(options | {"use_listings_cache": False}))
        except ImportError:
            raise missing_extra(f"A {scheme}:// path", "gcs") from None
        except (TypeError, ValueError, OSError) as error:
            raise UsageError(f"Check storage_options for {scheme}://: {describe(error)}") from None
        self._fs.retries = 1

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        with suppress(FileNotFoundError):
            found = self._call(
                "list", folder, lambda: self._fs.find(folder, detail=True, prefix=prefix)
            )
            start = f"{folder}/{prefix}"
            entries = (self._entry(info) for _, info in sorted(found.items()))
            return [entry for entry in entries if entry and entry.url.startswith(start)]
        return []

    def children(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            names = self._call("list", folder, lambda: self._fs.ls(folder, detail=False))
            inside = folder.partition("://")[2] + "/"
            found = (name.removeprefix(inside) for name in names if name.startswith(inside))
            return [name.rstrip("/") for name in found if name]
        return []

    def stat(self, url: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._entry(self._call("read", url, lambda: self._fs.info(url)))
        return None

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        span = {} if start == 0 and end is None else {"start": start, "end": end}
        with suppress(FileNotFoundError):
            return bytes(self._call("read", url, lambda: self._fs.cat_file(url, **span)))
        return None

    def put(self, url: str, data: bytes) -> None:
        self._write(url, data)

    def create(self, url: str, data: bytes) -> bool:
        return self._write(url, data, mode="create")

    def replace(self, url: str, data: bytes, version: str) -> bool:
        if self._scheme == "s3":
            return self._write(url, data, IfMatch=version)
        return self._write(url, data, if_generation_match=int(version))

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete", url, lambda: self._fs.rm_file(url))

    def upload(self, file: Path, url: str) -> None:
        try:
            self._call("write", url, lambda: self._fs.put_file(str(file), url))
        except FileNotFoundError:
            raise _no_bucket(url) from None
        file.unlink()

    def _write(self, url: str, data: bytes, **condition: Any) -> bool:
        def attempt() -> bool:
            try:
                self._fs.pipe_file(url, data, chunksize=_ONE_REQUEST, **condition)
            except Exception as error:
                if condition and _is_conflict(error):
                    return False
                raise
            return True

        try:
            return self._call("write", url, attempt)
        except FileNotFoundError:
            raise _no_bucket(url) from None

    def _call(self, verb: str, url: str, operation: Callable[[], Value]) -> Value:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_delay(self._patience),
            wait=tenacity.wait_random_exponential(0.1, max=3),
            reraise=True,
        )
        try:
            value = retrying(operation)
        except FileNotFoundError:
            self._patience = PATIENCE_S
            raise
        except Exception as error:
            problem = f"Cannot {verb} {url}: {describe(error)}"
            if _is_refusal(error):
                raise AccessDeniedError(
                    f"{problem}\nCheck the credentials, and that they may {verb} there."
                ) from error
            raise StorageError(
                f"{problem}\nCheck that the store is up, and check storage_options."
            ) from error
        self._patience = PATIENCE_S
        return value

    def _entry(self, info: dict[str, Any]) -> Entry | None:
        if info["type"] != "file" or info["name"].endswith("/"):
            return None
        version = str(info.get("ETag") or info["generation"])
        tag = info.get("md5Hash") or info.get("crc32c") or version
        return Entry(f"{self._scheme}://{info['name']}", int(info["size"]), version, tag)


def _http_status(error: BaseException) -> int | None:
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    return getattr(error, "code", None)


def _is_conflict(error: Exception) -> bool:
    # S3's 409 means that another conditional write is under way: that is retried.
    if _http_status(error) == 409:
        return False
    mismatch = _is_googles(error, "gcsfs.retry", "GenerationMismatchError")
    return isinstance(error, FileExistsError) or mismatch or _http_status(error) == 412


def _is_refusal(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError | NoCredentialsError | ProfileNotFound)
        or _is_googles(error, "google.auth.exceptions", "RefreshError")
        or _http_status(error) in (401, 403)
        # gcsfs turns a 403 into a plain OSError, with neither a type nor a code.
        or (type(error) is OSError and str(error).startswith("Forbidden"))
    )


def _may_pass(error: BaseException) -> bool:
    is_final = isinstance(error, FileNotFoundError | TypeError) or _is_refusal(error)
    return isinstance(error, Exception) and not is_final


def _is_googles(error: BaseException, module: str, name: str) -> bool:
    """Tests for an exception type of the optional `gcs` extra, without importing it."""
    return isinstance(error, getattr(sys.modules.get(module), name, ()))


def _no_bucket(url: str) -> UsageError:
    return UsageError(f"Cannot write {url}: the bucket does not exist. Create it, or fix the path.")
