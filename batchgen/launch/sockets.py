"""Knows where this user's warm owners listen, and how a command and an owner talk."""

import hashlib
import json
import math
import os
import stat
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from batchgen import signals
from batchgen.errors import BatchgenError, Failure
from batchgen.launch.python_path import PACKAGE, python_path
from batchgen.pool.pool_spec import file_versions
from batchgen.storage import aws_keys

_POLL_S = 0.5
_STOPPED_S = 3.0
# Variables whose names start so differ from one shell or command to the next, and no engine goes
# by them.
_IGNORED_PREFIXES = (
    "PWD",
    "OLDPWD",
    "SHLVL",
    "COLUMNS",
    "LINES",
    "PS1",
    "DISPLAY",
    "WINDOWID",
    "TERM",
    "TMUX",
    "SSH_",
    "XDG_SESSION_",
    "DBUS_",
    "PYTEST_",
    "BATCHGEN_LOG_DIR",
    "PYTHONPATH",
    *aws_keys.NAMES,
)


class OwnerLost(BatchgenError):
    def __init__(self) -> None:
        super().__init__(
            "The process that keeps the engines warm has ended.\n"
            "Finished records are saved. Run the same command to resume."
        )


class OwnerFrozen(BatchgenError):
    def __init__(self, pid: int | None) -> None:
        which = f" (process {pid})" if pid else ""
        super().__init__(
            f"The process that keeps the engines warm{which} does not answer.\n"
            "If it has only just begun, try again in a moment. If not, end it with `kill -9`, "
            "which also ends its engines."
        )


def pid_file(path: Path) -> Path:
    """Returns the file with the process id of the owner that listens on that socket."""
    return path.with_suffix(".pid")


def remove(path: Path) -> None:
    """Removes the socket of an owner that has ended. Hold the `lock` for it."""
    path.unlink(missing_ok=True)
    pid_file(path).unlink(missing_ok=True)


def folder() -> Path:
    """Returns the sockets' folder.

    It is not in the home folder, which machines may share, and whose path may be too long: a
    socket's whole path must fit in 107 bytes.
    """
    return Path(os.environ.get("BATCHGEN_RUN_DIR") or f"/tmp/batchgen-{os.getuid()}")


def is_private(path: Path) -> bool:
    """Whoever reaches an owner can run code as this user, and a false owner gets the jobs."""
    try:
        info = path.lstat()
    except OSError:
        return False
    is_open_to_others = info.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not is_open_to_others


def all_sockets() -> list[Path]:
    if not is_private(folder()):
        return []
    return sorted(folder().glob("*.sock"))


def socket_for_this_process() -> Path:
    """An owner serves only commands with its own Python, batchgen and environment."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name != "_" and not name.startswith(_IGNORED_PREFIXES)
    }
    code = file_versions(sorted(PACKAGE.rglob("*.py")))
    identity = json.dumps([sys.prefix, python_path(), code, variables], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return folder() / f"{digest[:16]}.sock"


def lock() -> FileLock:
    """Is held while a socket is made or removed."""
    return FileLock(folder() / "lock")


class Caller:
    """Calls an owner's methods. A signal may leave a reply unread, so the calls are numbered."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if nothing listens there."""
        self.path = path
        self._call_number = 0
        self._connection: Connection = Client(str(path), "AF_UNIX")

    def __call__(self, method: str, *arguments: Any, timeout_s: float = math.inf) -> Any:
        self._call_number += 1
        reply_number = 0
        reply = None
        try:
            with signals.held():
                self._connection.send((self._call_number, method, arguments))
            while reply_number != self._call_number:
                self._wait_for_reply(timeout_s)
                with signals.held():
                    reply_number, reply = self._connection.recv()
        except (EOFError, OSError):
            raise OwnerLost from None
        if isinstance(reply, Failure):
            raise reply.error()
        return reply

    def close(self) -> None:
        self._connection.close()

    def _wait_for_reply(self, timeout_s: float) -> None:
        """An owner that is suspended, as by SIGSTOP, gets a few seconds, whatever the timeout."""
        began = time.monotonic()
        while not self._connection.poll(_POLL_S):
            waited_s = time.monotonic() - began
            pid = self._owner_pid()
            if waited_s > timeout_s or (waited_s > _STOPPED_S and _is_stopped(pid)):
                raise OwnerFrozen(pid)

    def _owner_pid(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(pid_file(self.path).read_text())
        return None


def _is_stopped(pid: int | None) -> bool:
    with suppress(psutil.Error):
        return bool(pid) and psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
