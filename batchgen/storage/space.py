"""Explains a full disk: which folder, how large it is, and how much is needed."""

import errno
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchgen.errors import NoSpaceError


def is_full_disk(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def no_space(folder: str, advice: str) -> NoSpaceError:
    path = Path(folder)
    nearest_existing = next(parent for parent in (path, *path.parents) if parent.exists())
    disk = shutil.disk_usage(nearest_existing)
    return NoSpaceError(
        f"There is no space left in {folder}. Its disk has {size_text(disk.total)}, "
        f"with {size_text(disk.free)} free.\n{advice}"
    )


@contextmanager
def explaining_full_scratch(needed: int = 0) -> Iterator[None]:
    """Explains a full disk in code whose only local writes are to the temporary folder."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if not is_full_disk(error):
            raise
        room = f"room for up to {size_text(needed)}" if needed else "more room"
        advice = f"Nothing was changed. Set TMPDIR to a folder with {room}."
        raise no_space(tempfile.gettempdir(), advice) from None


def size_text(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.1f} MiB"
