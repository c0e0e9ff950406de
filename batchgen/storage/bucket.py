"""Stores files in a bucket, through fsspec, with bounded retries."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import tenacity

from batchgen.errors import AccessDeniedError, StorageError, UsageError, describe
from batchgen.storage.base import Entry, Value

# A request that fails is retried for this long.
PATIENCE_S = 60.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_PATIENCE_S = 8.0
# s3fs drops IfMatch from a multipart upload, so every write is a single PUT.
_SINGLE_PUT_BYTES = 4 << 30

Info = dict[str, Any]  # what fsspec says of a file


class Bucket(ABC):
    """Implements `Storage` for what S3 and GCS have in common."""

    scheme: ClassVar[str]

    def __init__(self, options: dict[str, Any]) -> None:
        self._options: dict[str, Any] = options | {"use_listings_cache": False}
        self._has_answered = False
        try:
            self._fs = self._connect()
        except (TypeError, ValueError, OSError) as error:
            problem = f"Check storage_options for {self.scheme}://: {describe(error)}"
            raise UsageError(problem) from None

    @abstractmethod
    def filesystem(self) -> Any:
        """Returns an fsspec file system that makes its own retries, for other libraries."""

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        with suppress(FileNotFoundError):
            infos = self._call("list", folder, lambda: self._find(folder, prefix))
            start = f"{folder}/{prefix}"
            entries = (self._entry(info) for _, info in sorted(infos.items()))
            return [entry for entry in entries if entry and entry.url.startswith(start)]
        return []

    def children(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self._call("list", folder, lambda: self._fs.ls(folder, detail=False))
            start = folder.partition("://")[2] + "/"  # fsspec's paths have no scheme
            names = (path.removeprefix(start) for path in paths if path.startswith(start))
            return [name.rstrip("/") for name in names if name]
        return []

    def subfolders(self, folder: str) -> list[str]:
        try:
            infos = self._call("list", folder, lambda: self._fs.ls(folder, detail=True))
        except FileNotFoundError as error:
            if self._is_missing_bucket(error):
                raise UsageError(f"Cannot list {folder}: the bucket does not exist.") from None
            return []
        start = folder.partition("://")[2] + "/"
        paths = (info["name"] for info in infos if info["type"] == "directory")
        names = (path.removeprefix(start).rstrip("/") for path in paths if path.startswith(start))
        return [name for name in names if name]

    def stat(self, url: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._entry(self._call("read", url, lambda: self._info(url)))
        return None

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        is_whole_file = start == 0 and end is None
        span = {} if is_whole_file else {"start": start, "end": end}
        with suppress(FileNotFoundError):
            return bytes(self._call("read", url, lambda: self._fetch(url, span)))
        return None

    def checksum(self, url: str, content_tag: str) -> str:
        """Returns the store's checksum of the file with this tag, or "" if it gives none."""
        return ""

    def put(self, url: str, data: bytes) -> None:
        self._write(url, data)

    def create(self, url: str, data: bytes) -> bool:
        return self._write(url, data, mode="create")

    @abstractmethod
    def replace(self, url: str, data: bytes, version: str) -> bool: ...

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete", url, lambda: self._fs.rm_file(url))

    def upload(self, file: Path, url: str) -> None:
        try:
            self._call("write", url, lambda: self._fs.put_file(str(file), url))
        except FileNotFoundError:
            raise _no_bucket(url) from None
        file.unlink()

    @abstractmethod
    def _connect(self) -> Any:
        """Returns an fsspec file system that tries each request once."""

    @abstractmethod
    def _fetch(self, url: str, span: dict[str, Any]) -> bytes:
        """Reads a file, or the bytes of it from the `start` to the `end` that `span` holds."""

    @abstractmethod
    def _is_conflict(self, error: Exception) -> bool:
        """Tells whether a write failed because its condition did not hold."""

    @abstractmethod
    def _is_access_denied(self, error: BaseException) -> bool:
        """Tells whether the credentials were missing, or the store refused them."""

    def _is_missing_bucket(self, error: FileNotFoundError) -> bool:
        """Not every library tells a missing bucket from an empty prefix."""
        return False

    def _find(self, folder: str, prefix: str) -> dict[str, Info]:
        return dict(self._fs.find(folder, detail=True, prefix=prefix))

    def _info(self, url: str) -> Info:
        return dict(self._fs.info(url))

    def _try(self, operation: Callable[[], Value]) -> Value:
        """Makes one try. A subclass looks for new credentials here."""
        return operation()

    def _is_transient(self, error: BaseException) -> bool:
        if isinstance(error, FileNotFoundError | TypeError) or self._is_access_denied(error):
            return False
        return isinstance(error, Exception)  # and not, say, a KeyboardInterrupt

    def _write(self, url: str, data: bytes, **condition: Any) -> bool:
        """Writes a file, or returns False if the condition does not hold."""

        def attempt() -> bool:
            try:
                self._fs.pipe_file(url, data, chunksize=_SINGLE_PUT_BYTES, **condition)
            except Exception as error:
                if condition and self._is_conflict(error):
                    return False
                raise
            return True

        try:
            return self._call("write", url, attempt)
        except FileNotFoundError:
            raise _no_bucket(url) from None

    def _call(self, verb: str, url: str, operation: Callable[[], Value]) -> Value:
        """Runs an operation with retries. `verb` and `url` describe it in an error."""
        first_failure_s: float | None = None

        def is_out_of_patience(state: tenacity.RetryCallState) -> bool:
            """Counts from the first failure, since one upload may outlast the whole patience."""
            nonlocal first_failure_s
            elapsed_s = state.seconds_since_start or 0.0
            if first_failure_s is None:
                first_failure_s = elapsed_s
            patience_s = PATIENCE_S if self._has_answered else FIRST_CONTACT_PATIENCE_S
            return elapsed_s - first_failure_s >= patience_s

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            stop=is_out_of_patience,
            wait=tenacity.wait_random_exponential(0.1, max=3),
            reraise=True,
        )
        try:
            value: Value = retrying(self._try, operation)
        except FileNotFoundError:
            self._has_answered = True
            raise
        except Exception as error:
            problem = f"Cannot {verb} {url}: {describe(error)}"
            if self._is_access_denied(error):
                raise AccessDeniedError(
                    f"{problem}\nCheck the credentials, and that they may {verb} there."
                ) from error
            raise StorageError(
                f"{problem}\nCheck that the store is up, and check storage_options."
            ) from error
        self._has_answered = True
        return value

    def _entry(self, info: Info) -> Entry | None:
        if info["type"] != "file" or info["name"].endswith("/"):
            return None
        version = str(info.get("ETag") or info["generation"])
        content_tag = info.get("md5Hash") or info.get("crc32c") or version
        return Entry(f"{self.scheme}://{info['name']}", int(info["size"]), version, content_tag)


def _no_bucket(url: str) -> UsageError:
    return UsageError(f"Cannot write {url}: the bucket does not exist. Create it, or fix the path.")
