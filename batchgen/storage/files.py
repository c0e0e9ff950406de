"""Opens a stored file as a Python file object."""

import io
from typing import BinaryIO

from fsspec.spec import AbstractBufferedFile

from batchgen.errors import UnreadableFileError
from batchgen.storage.base import Storage


class _StoredFile(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> bytes:
        storage: Storage = self.fs
        end = min(end, self.size)
        data = storage.read(self.path, start, end) if start < end else b""
        if data is None or len(data) < end - start:
            raise UnreadableFileError("it changed or was removed while it was being read")
        return data


def open_file(storage: Storage, url: str, size: int, block_bytes: int) -> BinaryIO:
    """Reads by byte range, so that a failed read is retried from where it was."""
    unbuffered = _StoredFile(storage, url, size=size, cache_type="none")
    return io.BufferedReader(unbuffered, block_bytes)
