"""Owns a private Ray and its pools between commands. It ends when it has neither left.

`warm.py` starts it, with the socket on which to listen as its standard input.
"""

import os
import re
import select
import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchgen.errors import BatchgenError, Failure
from batchgen.launch import logs, signals, sockets
from batchgen.launch.session import Session
from batchgen.launch.warm import WarmEngine
from batchgen.pool.pool_spec import PoolSpec
from batchgen.records import Record
from batchgen.run.runner import Pipeline, Work
from batchgen.scheduler.messages import StatusUpdate

if TYPE_CHECKING:
    from batchgen.pool.pools import Pools

_LOOK_INTERVAL_S = 0.2
_PID = re.compile(r"pid=(\d+)")  # with which Ray starts each line that a worker prints


class _Service:
    """Answers one command's calls."""

    def __init__(self, pools: "Pools", log: Path, others: set["_Service"]) -> None:
        from batchgen.pool.owner import RayOwner

        self._pools, self._others, self._owner = pools, others, RayOwner(pools)
        self.live_nodes, self.expect = self._owner.live_nodes, self._owner.expect
        self._log = log.open(errors="replace")
        self._pids: set[int] | None = None
        # A replica prints before the run first hears of it.
        self._unclaimed: deque[str] = deque(maxlen=1000)
        self._pipeline: Pipeline | None = None
        self._items: Iterator[Any] = iter(())
        self._run = ExitStack()

    def serve(self, connection: Connection) -> None:
        try:
            with connection, self._log, suppress(EOFError, OSError):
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
                self._others.discard(self)

    def start(self, pool_spec: PoolSpec, work: Work) -> None:
        self._begin(pool_spec, set())
        self._pipeline = self._run.enter_context(self._owner.start(pool_spec, work))
        self._items = self._pipeline.updates()

    def preview(self, pool_spec: PoolSpec, records: list[Record]) -> None:
        self._begin(pool_spec, None)
        self._items = self._owner.preview(pool_spec, records)

    def pipeline(self, method: str, *arguments: Any) -> Any:
        return getattr(self._pipeline, method)(*arguments)

    def next(self) -> tuple[list[Any], str]:
        """Returns the next item, if there is one, and what the run's replicas have printed."""
        items = [item for item in [next(self._items, self)] if item is not self]
        if self._pids is None:
            return items, self._log.read()
        for update in (item for item in items if isinstance(item, StatusUpdate)):
            self._pids |= {replica.pid for replica in update.replicas}
        lines, printed = [*self._unclaimed, *self._log.readlines()], ""
        self._unclaimed.clear()
        for line in lines:
            if (pid := _PID.search(line)) and int(pid[1]) in self._pids:
                printed += line
            elif pid:
                self._unclaimed.append(line)
        return items, printed

    def finish(self) -> None:
        self._pipeline, items, self._items = None, self._items, iter(())
        getattr(items, "close", lambda: None)()
        self._run.close()

    def list_engines(self) -> list[WarmEngine]:
        return [
            WarmEngine(
                model=pool.spec.context.job.model.name,
                type=pool.spec.context.job.engine.type,
                replicas=pool.spec.placement.replicas,
                gpus=pool.spec.placement.replicas * pool.spec.placement.gpus,
                jobs=(jobs := list(pool.runs.values())),
                until=None if jobs else datetime.fromtimestamp(pool.warm_until, UTC),
                owner_pid=os.getpid(),
            )
            for pool in self._pools.current
        ]

    def release_idle(self, only_with_devices: bool) -> tuple[int, int | None]:
        """Also returns this process's id, if it will end when the caller hangs up."""
        count = self._pools.release_idle(only_with_devices=only_with_devices)
        return count, None if self._pools.current or self._others - {self} else os.getpid()

    def _begin(self, pool_spec: PoolSpec, pids: set[int] | None) -> None:
        self.finish()
        pool_spec.context.remember_secrets()
        self._log.seek(0, os.SEEK_END)
        self._pids = pids
        self._unclaimed.clear()


def _serve(listener: socket.socket, log: Path) -> None:
    """The command that started this process calls before it lets go of the lock."""
    from batchgen.pool.pools import Pools

    pools, services = Pools(is_warm=True), set[_Service]()
    while True:
        signals.check()
        if select.select([listener], [], [], _LOOK_INTERVAL_S)[0]:
            services.add(service := _Service(pools, log, services))
            connection = Connection(listener.accept()[0].detach())
            threading.Thread(target=service.serve, args=(connection,), daemon=True).start()
        pools.tidy()
        if not (pools.current or services):
            with sockets.lock():
                if not select.select([listener], [], [], 0)[0]:
                    sockets.remove(Path(listener.getsockname()))
                    return pools.wait_until_gone()


def _refuse(listener: socket.socket, failure: Failure) -> None:
    """Tells the commands that are waiting why there is no Ray."""
    with sockets.lock():
        sockets.remove(Path(listener.getsockname()))
    while select.select([listener], [], [], 0)[0]:
        with Connection(listener.accept()[0].detach()) as connection, suppress(EOFError, OSError):
            connection.send((connection.recv()[0], failure))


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
                return _refuse(listener, Failure.of(error))
            _serve(listener, log)
    except Exception as error:
        print(Failure.of(error).message)
    finally:
        os._exit(0)  # Ray's threads would hold up a normal exit for seconds


if __name__ == "__main__":
    main()
