"""Defines the operations that batchgen needs of a disk or a bucket."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from batchgen.errors import AccessDeniedError

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Entry:
    url: str
    size: int
    version: str  # changes with every write; what `replace` compares
    content_tag: str  # stays if the same bytes are written again, where the store can tell


class Storage(Protocol):
    """Every write is whole or absent. Trouble that does not pass raises StorageError."""

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        """Returns every file below `folder` whose path there starts with `prefix`, sorted."""

    def children(self, folder: str) -> list[str]:
        """Returns the names directly in `folder`."""

    def stat(self, url: str) -> Entry | None: ...

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        """Returns None if there is no such file."""

    def put(self, url: str, data: bytes) -> None: ...

    def create(self, url: str, data: bytes) -> bool:
        """Write unless the file exists. After a lost reply, it may be this call's own file."""

    def replace(self, url: str, data: bytes, version: str) -> bool:
        """Write only over the given version."""

    def delete(self, url: str) -> None: ...

    def upload(self, file: Path, url: str) -> None:
        """Move a local file of any size into place."""


def in_parallel(
    operation: Callable[[Item], Value], items: Iterable[Item], at_once: int = 16
) -> list[Value]:
    """Overlap the round trips of many small storage operations."""
    todo = list(items)
    if len(todo) < 4:
        return [operation(item) for item in todo]
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(operation, todo))
    finally:
        pool.shutdown(cancel_futures=True)


def file_at(storage: Storage, path: str) -> Entry | None:
    """Looks at a path that may be a folder. A policy for `folder/*` allows nothing on `folder`."""
    try:
        return storage.stat(path)
    except AccessDeniedError:
        storage.children(path)  # raises if the folder is out of bounds too
        return None
