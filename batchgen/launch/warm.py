"""Uses the engines that a warm owner keeps between commands. Nothing here imports Ray.

The command stays its job's driver, with its own lease, log, credentials and signals. Only its
calls to the pools go to the owner, which stops a run whose command has gone.
"""

import math
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel

from batchgen import processes
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.launch import sockets
from batchgen.launch.python_path import python_path
from batchgen.launch.sockets import Caller, OwnerLost
from batchgen.pool.placement import Resources
from batchgen.pool.pool_spec import PoolSpec
from batchgen.records import Record
from batchgen.run.runner import Work
from batchgen.scheduler.messages import StatusUpdate
from batchgen.state.preparation import WorkItem
from batchgen.state.spending import Spending
from batchgen.storage import aws_keys

_EXIT_TIMEOUT_S = 30
_LIST_TIMEOUT_S = 20


class WarmEngine(BaseModel):
    model: str
    type: str
    replicas: int
    gpus: float
    jobs: list[str]  # those that run on it now
    until: datetime | None  # None while it is in use
    owner_pid: int


class WarmOwner:
    """Stands in for the `RayOwner` in the owner's process. `warm_owner.py` answers its calls."""

    def __init__(self, call: Caller) -> None:
        self.call = call

    def live_nodes(self) -> dict[str, Resources]:
        nodes: dict[str, Resources] = self.call("live_nodes")
        return nodes

    def expect(self, keys: list[str]) -> None:
        self.call("expect", keys)

    def start(self, pool_spec: PoolSpec, work: Work) -> "_RemotePipeline":
        self.call("start", pool_spec, work)
        return _RemotePipeline(self.call)

    def preview(
        self, pool_spec: PoolSpec, records: list[Record]
    ) -> Iterator[list[JsonObject] | None]:
        self.call("preview", pool_spec, records)
        return _remote_items(self.call)


class _RemotePipeline:
    def __init__(self, call: Caller) -> None:
        self._call = call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OwnerLost):
            self._call("finish")

    def start_replicas(self) -> None:
        self._call("pipeline", "start_replicas")

    def prepare(self, items: list[WorkItem]) -> None:
        self._call("pipeline", "prepare", items)

    def close_input(self) -> None:
        self._call("pipeline", "close_input")

    def updates(self) -> Iterator[StatusUpdate]:
        return _remote_items(self._call)

    def stop(self) -> Spending | None:
        spent: Spending | None = None
        with suppress(OwnerLost):
            spent = self._call("pipeline", "stop")
        return spent


def _remote_items(call: Caller) -> Iterator[Any]:
    """Yields the run's updates, or the preview's items, as the owner makes them.

    What the replicas have printed comes with each, and goes to this command's log.
    """
    while True:
        items, printed = call("next")
        sys.stderr.write(printed)
        if not items:
            return
        yield from items


def connect(*, may_start: bool) -> WarmOwner | None:
    """Returns the owner that suits this process, if there is one or it may start one."""
    folder = sockets.folder()
    if not may_start and not sockets.all_sockets():
        return None
    with suppress(OSError):
        folder.mkdir(0o700)
    if not sockets.is_private(folder):
        raise UsageError(
            f"{folder} must be a folder that only you can open, to keep engines warm.\n"
            "Nothing was changed. Remove it, or set BATCHGEN_RUN_DIR to a short path of your own."
        )
    path = sockets.socket_for_this_process()
    with sockets.lock():  # so that the owner does not decide to end meanwhile
        call = _reach(path)
        if call is None and may_start:
            _start_owner(path)
            call = Caller(path)
    return WarmOwner(call) if call else None


def list_engines() -> list[WarmEngine]:
    engines: list[WarmEngine] = []
    for engines_of_owner in _ask_all("list_engines", timeout_s=_LIST_TIMEOUT_S):
        engines += engines_of_owner
    return engines


def stop_idle() -> int:
    """Returns how many engines it has ended, once their processes are gone."""
    return _release_idle(only_with_devices=False)


def free_devices(except_owner: object) -> None:
    """Ends the idle engines that other owners keep on devices.

    Each owner has a Ray of its own, which knows nothing of the GPUs that the others hold.
    """
    except_socket = except_owner.call.path if isinstance(except_owner, WarmOwner) else None
    _release_idle(only_with_devices=True, except_socket=except_socket)


def _release_idle(*, only_with_devices: bool, except_socket: Path | None = None) -> int:
    # An owner ends only once its caller has hung up, so all are asked before any is waited for.
    replies = list(_ask_all("release_idle", only_with_devices, except_socket=except_socket))
    total = 0
    for count, ending_pid in replies:
        total += count
        if ending_pid:
            with suppress(psutil.Error):
                # It ends all its Ray's processes before itself.
                processes.wait_until_dead([psutil.Process(ending_pid)], _EXIT_TIMEOUT_S)
    return total


def _ask_all(
    method: str, *arguments: Any, except_socket: Path | None = None, timeout_s: float = math.inf
) -> Iterator[Any]:
    """Yields each owner's reply."""
    for path in sockets.all_sockets():
        with sockets.lock():
            call = _reach(path) if path != except_socket else None
        if call:
            with closing(call), suppress(OwnerLost):
                yield call(method, *arguments, timeout_s=timeout_s)


def _reach(path: Path) -> Caller | None:
    try:
        return Caller(path)
    except (FileNotFoundError, ConnectionRefusedError):  # its owner has ended, or was killed
        sockets.remove(path)
        return None


def _start_owner(path: Path) -> None:
    """The socket is made here, so that it can be called at once. AWS keys stay each job's own."""
    variables = {name: value for name, value in os.environ.items() if name not in aws_keys.NAMES}
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(path))
        except OSError as error:
            raise UsageError(f"Cannot listen at {path}: {error}. Set BATCHGEN_RUN_DIR.") from None
        listener.listen()
        owner = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchgen.launch.warm_owner"],
            env=variables | {"PYTHONPATH": python_path()},
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    sockets.pid_file(path).write_text(str(owner.pid))
