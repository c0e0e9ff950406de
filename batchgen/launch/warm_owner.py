"""Owns a private Ray and its pools between commands. It ends when no pool or command is left.

`warm.py` starts it, with the socket on which to listen as its standard input.
"""

import itertools
import os
import re
import select
import socket
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchgen import signals
from batchgen.errors import BatchgenError, Failure
from batchgen.launch import logs, sockets
from batchgen.launch.session import Session
from batchgen.launch.warm import WarmEngine
from batchgen.pool.placement import Resources
from batchgen.pool.pool_spec import PoolSpec
from batchgen.records import Record
from batchgen.run.runner import Pipeline, Work
from batchgen.scheduler.messages import StatusUpdate

if TYPE_CHECKING:
    from batchgen.pool.pool import Pool
    from batchgen.pool.pools import Pools

_POLL_INTERVAL_S = 0.2
_MAX_UNCLAIMED_LINES = 1000
_PID = re.compile(r"pid=(\d+)")  # with which Ray starts each line that a worker prints


class _LogFollower:
    """Picks what one command's replicas print out of the log that all the owner's workers share."""

    def __init__(self, log: Path) -> None:
        self._file = log.open(errors="replace")
        self._pids: set[int] | None = None  # None if every line is wanted
        # A replica prints before the run first hears of it.
        self._unclaimed: deque[str] = deque(maxlen=_MAX_UNCLAIMED_LINES)

    def restart(self, *, wants_every_line: bool) -> None:
        """Skips all that has been printed so far."""
        self._file.seek(0, os.SEEK_END)
        self._pids = None if wants_every_line else set()
        self._unclaimed.clear()

    def claim(self, update: StatusUpdate) -> None:
        """From now on, the lines of the update's replicas are wanted."""
        if self._pids is not None:
            self._pids |= {replica.pid for replica in update.replicas}

    def read(self) -> str:
        if self._pids is None:
            return self._file.read()
        lines = [*self._unclaimed, *self._file.readlines()]
        self._unclaimed.clear()
        claimed = []
        for line in lines:
            match = _PID.search(line)
            if match is None:
                continue
            if int(match[1]) in self._pids:
                claimed.append(line)
            else:
                self._unclaimed.append(line)
        return "".join(claimed)

    def close(self) -> None:
        self._file.close()


class _Handler:
    """Answers one command's calls. `warm.py` calls the methods after `serve` by their names."""

    def __init__(self, pools: "Pools", log: Path, handlers: set["_Handler"]) -> None:
        """`handlers` are those of all the connected commands. This one leaves it when it ends."""
        from batchgen.pool.owner import RayOwner

        self._pools = pools
        self._handlers = handlers
        self._owner = RayOwner(pools)
        self._log = _LogFollower(log)
        self._pipeline: Pipeline | None = None
        self._items: Iterator[Any] = iter(())  # the run's updates, or what the preview yields
        self._run = ExitStack()

    def serve(self, connection: Connection) -> None:
        try:
            with connection, closing(self._log), suppress(EOFError, OSError):
                while True:
                    number, method, arguments = connection.recv()
                    try:
                        reply = getattr(self, method)(*arguments)
                    except Exception as error:
                        reply = Failure.of(error)
                    connection.send((number, reply))
        finally:
            try:
                if self._pipeline:  # its command was killed
                    self._pipeline.stop()
                self.finish()
                self.expect([])
            finally:
                self._handlers.discard(self)

    def live_nodes(self) -> dict[str, Resources]:
        return self._owner.live_nodes()

    def expect(self, keys: list[str]) -> None:
        self._owner.expect(keys)

    def start(self, pool_spec: PoolSpec, work: Work) -> None:
        self._begin(pool_spec, wants_every_line=False)
        self._pipeline = self._run.enter_context(self._owner.start(pool_spec, work))
        self._items = self._pipeline.updates()

    def preview(self, pool_spec: PoolSpec, records: list[Record]) -> None:
        self._begin(pool_spec, wants_every_line=True)  # no update will name its replica
        self._items = self._owner.preview(pool_spec, records)

    def pipeline(self, method: str, *arguments: Any) -> Any:
        return getattr(self._pipeline, method)(*arguments)

    def next(self) -> tuple[list[Any], str]:
        """Returns the next item in a list, which is empty at the end, and what was printed."""
        items = list(itertools.islice(self._items, 1))
        if items and isinstance(items[0], StatusUpdate):
            self._log.claim(items[0])
        return items, self._log.read()

    def finish(self) -> None:
        items = self._items
        self._items = iter(())
        self._pipeline = None
        if isinstance(items, Generator):
            items.close()  # a preview then leaves its pool
        self._run.close()

    def list_engines(self) -> list[WarmEngine]:
        return [_describe(pool) for pool in self._pools.current]

    def release_idle(self, only_with_devices: bool) -> tuple[int, int | None]:
        """Returns how many pools have ended, and this process's id if it is about to end too."""
        count = self._pools.release_idle(only_with_devices=only_with_devices)
        other_commands = self._handlers - {self}
        if self._pools.current or other_commands:
            return count, None
        return count, os.getpid()

    def _begin(self, pool_spec: PoolSpec, *, wants_every_line: bool) -> None:
        self.finish()
        pool_spec.context.remember_secrets()
        self._log.restart(wants_every_line=wants_every_line)


def _describe(pool: "Pool") -> WarmEngine:
    job = pool.spec.context.job
    placement = pool.spec.placement
    running_jobs = list(pool.runs.values())
    return WarmEngine(
        model=job.model.name,
        type=job.engine.type,
        replicas=placement.replicas,
        gpus=placement.replicas * placement.gpus,
        jobs=running_jobs,
        until=None if running_jobs else datetime.fromtimestamp(pool.warm_until, UTC),
        owner_pid=os.getpid(),
    )


def _serve(listener: socket.socket, log: Path) -> None:
    """Returns once it has no pool and no command.

    The command that started this process connects before it lets go of the lock, so it is served.
    """
    from batchgen.pool.pools import Pools

    pools = Pools(is_warm=True)
    handlers: set[_Handler] = set()
    while True:
        signals.check()
        if _has_caller(listener, _POLL_INTERVAL_S):
            handler = _Handler(pools, log, handlers)
            handlers.add(handler)
            connection = _accept(listener)
            threading.Thread(target=handler.serve, args=(connection,), daemon=True).start()
        pools.tidy()
        if not pools.current and not handlers:
            with sockets.lock():
                if not _has_caller(listener):
                    sockets.remove(Path(listener.getsockname()))
                    pools.wait_until_gone()
                    return


def _refuse(listener: socket.socket, failure: Failure) -> None:
    """Tells the commands that are waiting why there is no Ray."""
    with sockets.lock():
        sockets.remove(Path(listener.getsockname()))
    while _has_caller(listener):
        with _accept(listener) as connection, suppress(EOFError, OSError):
            number, _method, _arguments = connection.recv()
            connection.send((number, failure))


def _has_caller(listener: socket.socket, wait_s: float = 0) -> bool:
    readable, _, _ = select.select([listener], [], [], wait_s)
    return bool(readable)


def _accept(listener: socket.socket) -> Connection:
    accepted, _ = listener.accept()
    return Connection(accepted.detach())


def main() -> None:
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Ray's processes must not hold the socket open
    signals.install()
    *_, log = logs.divert("engines")
    try:
        with Session(None, "engines") as session:
            try:
                session.connect()
            except BatchgenError as error:
                _refuse(listener, Failure.of(error))
                return
            _serve(listener, log)
    except Exception as error:
        print(Failure.of(error).message)
    finally:
        os._exit(0)  # Ray's threads would hold up a normal exit for seconds


if __name__ == "__main__":
    main()
