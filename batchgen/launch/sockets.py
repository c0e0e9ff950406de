"""Knows where this user's warm owners listen, and how a command and an owner talk."""

import hashlib
import json
import os
import stat
import sys
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from filelock import FileLock

from batchgen.errors import BatchgenError, Failure
from batchgen.launch import signals
from batchgen.launch.python_path import PACKAGE, python_path
from batchgen.pool.need import versions_of
from batchgen.storage import aws_keys

# These differ from one shell or command to the next, and no engine goes by them.
_PASSING = (
    *("PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PS1", "DISPLAY", "WINDOWID", "TERM", "TMUX"),
    *(
        "SSH_",
        "XDG_SESSION_",
        "DBUS_",
        "PYTEST_",
        "BATCHGEN_LOG_DIR",
        "PYTHONPATH",
        *aws_keys.NAMES,
    ),
)


class OwnerLost(BatchgenError):
    def __init__(self) -> None:
        super().__init__(
            "The process that keeps the engines warm has ended.\n"
            "Finished records are saved. Run the same command to resume."
        )


def folder() -> Path:
    """A socket's whole path must fit in 107 bytes, and a home may be shared between machines."""
    return Path(os.environ.get("BATCHGEN_RUN_DIR") or f"/tmp/batchgen-{os.getuid()}")


def is_private(path: Path) -> bool:
    """Whoever reaches an owner can run code as this user, and a false owner gets the jobs."""
    try:
        about = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(about.st_mode) and about.st_uid == os.getuid() and not about.st_mode & 0o077


def all_sockets() -> list[Path]:
    return sorted(folder().glob("*.sock")) if is_private(folder()) else []


def own_socket() -> Path:
    """An owner serves only commands with its own Python, batchgen and environment."""
    variables = {k: v for k, v in os.environ.items() if k != "_" and not k.startswith(_PASSING)}
    code = versions_of(sorted(PACKAGE.rglob("*.py")))
    identity = json.dumps([sys.prefix, python_path(), code, variables], sort_keys=True)
    return folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.sock"


def lock() -> FileLock:
    """Is held while a socket is made or removed."""
    return FileLock(folder() / "lock")


class Caller:
    """Calls an owner's methods. A signal may leave a reply unread, so the calls are numbered."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if nothing listens there."""
        self.path, self._count = path, 0
        self._connection: Connection = Client(str(path), "AF_UNIX")

    def __call__(self, method: str, *arguments: Any) -> Any:
        self._count += 1
        number, reply = 0, None
        try:
            with signals.held():
                self._connection.send((self._count, method, arguments))
            while number != self._count:
                self._connection.poll(None)
                with signals.held():
                    number, reply = self._connection.recv()
        except (EOFError, OSError):
            raise OwnerLost from None
        if isinstance(reply, Failure):
            raise reply.error()
        return reply

    def close(self) -> None:
        self._connection.close()
