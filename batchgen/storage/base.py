"""Defines the operations that batchgen needs of a disk or a bucket."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from batchgen.errors import AccessDeniedError

Item = TypeVar("Item")
Value = TypeVar("Value")

_MIN_ITEMS_FOR_THREADS = 4


@dataclass(frozen=True, slots=True)
class Entry:
    """Describes one stored file."""

    url: str
    size: int
    version: str  # changes with every write; `replace` compares it
    content_tag: str  # stays the same if the same bytes are written again, if the store can tell


class Storage(Protocol):
    """Every write is atomic. A failure that retries do not overcome raises StorageError."""

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        """Returns every file below `folder` whose path there starts with `prefix`, sorted."""

    def children(self, folder: str) -> list[str]:
        """Returns the names directly in `folder`."""

    def subfolders(self, folder: str) -> list[str]:
        """Returns the names of the folders directly in `folder`, and of links to folders."""

    def stat(self, url: str) -> Entry | None:
        """Describes a file, or returns None if there is no such file."""

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        """Returns the bytes from `start` up to `end`, or None if there is no such file."""

    def put(self, url: str, data: bytes) -> None:
        """Writes a file, over any that is there."""

    def create(self, url: str, data: bytes) -> bool:
        """Writes a file, or returns False if it exists.

        If a reply was lost and the request was retried, the file that exists may be this call's.
        """

    def replace(self, url: str, data: bytes, version: str) -> bool:
        """Writes over the given version of a file, or returns False if it has another."""

    def delete(self, url: str) -> None:
        """Removes a file, if it exists."""

    def upload(self, file: Path, url: str) -> None:
        """Moves a local file of any size into place."""


def in_parallel(
    operation: Callable[[Item], Value], items: Iterable[Item], at_once: int = 16
) -> list[Value]:
    """Overlaps the round trips of many small storage operations."""
    todo = list(items)
    if len(todo) < _MIN_ITEMS_FOR_THREADS:
        return [operation(item) for item in todo]
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(operation, todo))
    finally:
        pool.shutdown(cancel_futures=True)


def file_at(storage: Storage, path: str) -> Entry | None:
    """Describes the file at a path, or returns None if the path is a folder or does not exist.

    An access policy for `folder/*` denies a request for `folder` itself, which is no error here.
    """
    try:
        return storage.stat(path)
    except AccessDeniedError:
        storage.children(path)  # raises if listing the folder is denied too
        return None
