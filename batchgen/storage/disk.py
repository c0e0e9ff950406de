"""Stores files on a local or shared file system."""

import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.errors import AccessDeniedError, StorageError
from batchgen.storage.base import Entry
from batchgen.storage.space import is_full_disk, no_space

_ABSENT = (FileNotFoundError, NotADirectoryError)


class Disk:
    """Writes each file under a temporary name, syncs it, and then links or renames it into place.

    The temporary file is in `scratch`, or by default in the file's own folder.
    """

    def __init__(self, scratch: str | None = None) -> None:
        self._scratch = scratch

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        with _explained("list", folder):
            return sorted(_walk(folder, prefix, frozenset()), key=lambda entry: entry.url)

    def children(self, folder: str) -> list[str]:
        with _explained("list", folder), suppress(*_ABSENT):
            return os.listdir(folder)
        return []

    def subfolders(self, folder: str) -> list[str]:
        with _explained("list", folder), suppress(*_ABSENT), os.scandir(folder) as children:
            return [child.name for child in children if _is_folder(child)]
        return []

    def stat(self, url: str) -> Entry | None:
        with _explained("read", url), suppress(*_ABSENT):
            info = os.stat(url)
            return _entry(url, info) if stat.S_ISREG(info.st_mode) else None
        return None

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        with _explained("read", url), suppress(*_ABSENT), open(url, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def put(self, url: str, data: bytes) -> None:
        with self._staged(url, data) as staged:
            os.replace(staged, url)

    def create(self, url: str, data: bytes) -> bool:
        with self._staged(url, data) as staged:
            try:
                os.link(staged, url)
            except FileExistsError:
                return False
            return True

    def replace(self, url: str, data: bytes, version: str) -> bool:
        with self._staged(url, data) as staged, suppress(FileNotFoundError):
            with open(url, "r+b") as old:
                # A writer that had to wait for the lock then finds that the version has changed.
                fcntl.flock(old, fcntl.LOCK_EX)
                if _entry(url, os.stat(url)).version == version:
                    os.replace(staged, url)
                    return True
            return False
        return False

    def delete(self, url: str) -> None:
        with _explained("delete", url), suppress(*_ABSENT):
            os.unlink(url)

    def upload(self, file: Path, url: str) -> None:
        with self._staged(url, b"") as staged:
            shutil.move(file, staged)
            _sync(staged)
            os.replace(staged, url)

    @contextmanager
    def _staged(self, url: str, data: bytes) -> Iterator[str]:
        """Yields the path of a temporary file that holds `data`, and syncs the folder after."""
        folder = os.path.dirname(url)
        scratch = self._scratch or folder
        staged = f"{scratch}/.{uuid.uuid4().hex}.tmp"
        with _explained("write", url):
            os.makedirs(scratch, exist_ok=True)
            try:
                with open(staged, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.makedirs(folder, exist_ok=True)
                yield staged
                _sync(folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(staged)


def _sync(path: str) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_folder(child: os.DirEntry[str]) -> bool:
    try:
        return child.is_dir()
    except OSError as error:
        # A link to itself leads nowhere. Any other may be a folder, which then fails by itself.
        return error.errno != errno.ELOOP


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[Entry]:
    real_folder = os.path.realpath(folder)
    if real_folder in ancestors:  # a loop of links
        return
    with suppress(*_ABSENT), os.scandir(folder) as children:
        for child in children:
            if not child.name.startswith(prefix):
                continue
            with suppress(FileNotFoundError):
                if child.is_dir():
                    yield from _walk(child.path, "", ancestors | {real_folder})
                elif child.is_file():
                    yield _entry(child.path, child.stat())


def _entry(url: str, info: os.stat_result) -> Entry:
    content_tag = f"{info.st_size}-{info.st_mtime_ns}"
    version = f"{content_tag}-{info.st_ino}"
    return Entry(url, info.st_size, version, content_tag)


@contextmanager
def _explained(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            advice = "Nothing was lost. Make room there, and run the same command again."
            raise no_space(os.path.dirname(url), advice) from error
        problem = f"Cannot {verb} {url}: {error.strerror or error}."
        if isinstance(error, PermissionError):
            raise AccessDeniedError(problem) from error
        raise StorageError(problem) from error
