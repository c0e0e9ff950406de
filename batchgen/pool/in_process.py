"""Runs a pool and a job's readers on threads of this process, for work too small to repay Ray.

The dispatcher, the scheduler and the replicas are those that Ray runs. They share one event loop.
"""

import asyncio
import os
import resource
import socket
import threading
import uuid
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

import uvloop

from batchgen.engines.base import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.engines.seeds import random_seed
from batchgen.errors import BatchgenError, Failure, describe
from batchgen.jsontext import JsonObject
from batchgen.pool.preview_visit import POLL_S, PreviewVisit, shown_rows
from batchgen.prepare.work_items import run_work_item
from batchgen.records import Record
from batchgen.replica.replica import Replica, Visit, scheduler_of
from batchgen.results.summary import ReplicaStatus
from batchgen.run.runner import SAVE_S, Work
from batchgen.scheduler.dispatcher import Dispatcher, RunClosed
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.output import Output
from batchgen.state.preparation import WorkItem
from batchgen.state.spending import Spending

Value = TypeVar("Value")
BuildEngine = Callable[[EngineConfig], Engine]

# A thread that hangs on storage cannot be ended, and must not keep the command from ending.
_SHUTDOWN_TIMEOUT_S = 3.0
# Each request in flight holds a socket, and many systems begin a process with 256 or 1,024 files.
_OPEN_FILES = 65_536


class InProcessPool:
    """Does for a pool what Ray does: it starts the replicas, and restarts one when told to."""

    def __init__(
        self,
        config: EngineConfig,
        build: BuildEngine = build_engine,
        size: int = 1,
        *,
        is_kept: bool = False,
    ) -> None:
        """In a pool that `is_kept`, idle replicas stay, so that it can take another run."""
        self.size = size
        self.dispatcher = Dispatcher(self._restart)
        self.error: BaseException | None = None  # what ended a replica, if one has failed
        self._build = lambda: build(replace(config, seed=random_seed()))
        self._is_kept = is_kept
        self._replicas: dict[str, asyncio.Task[None]] = {}  # by slot
        self._ended = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run_loop, name="replicas", daemon=True)

    def __enter__(self) -> Self:
        _raise_open_file_limit()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._ended.set)
        self._thread.join(_SHUTDOWN_TIMEOUT_S)

    @property
    def is_running(self) -> bool:
        return not all(replica.done() for replica in list(self._replicas.values()))

    def call(self, coroutine: Coroutine[Any, Any, Value], timeout_s: float | None = None) -> Value:
        """Runs it on the pool's loop, from another thread. Raises RunClosed once the pool ends."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:  # the loop is closed
            coroutine.close()
            raise RunClosed from None
        try:
            return future.result(timeout_s)
        except CancelledError:
            raise RunClosed from None
        finally:
            future.cancel()  # a signal may have ended the wait

    def close_run(self, run: str) -> None:
        """Does not wait, so that a loop which is blocked cannot keep the command from ending."""
        asyncio.run_coroutine_threadsafe(self.dispatcher.close(run), self._loop)

    async def invite(self, run: str, visit: Visit) -> None:
        """Has the replicas work for the run, and starts them if it is the first."""
        await self.dispatcher.invite(run, visit, self._is_kept)
        if not self._replicas:
            for slot in range(self.size):
                self._start_replica(str(slot))

    def _start_replica(self, slot: str) -> None:
        identity = ReplicaStatus(id=slot, node=socket.gethostname(), pid=os.getpid())
        replica = Replica(self.dispatcher, self._build, identity)
        self._replicas[slot] = asyncio.create_task(self._run_replica(replica))

    async def _run_replica(self, replica: Replica) -> None:
        try:
            await replica.run()
        except Exception as error:
            self.error = error

    def _restart(self, slot: str) -> None:
        self._replicas[slot].cancel()
        self._start_replica(slot)

    def _run_loop(self) -> None:
        with self._runner:
            self._runner.run(self._until_ended())

    async def _until_ended(self) -> None:
        await self._ended.wait()
        await self.dispatcher.end()
        await asyncio.gather(*self._replicas.values(), return_exceptions=True)


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):  # the system allows fewer than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class InProcessPipeline:
    """Runs one pass of a job."""

    def __init__(self, pool: InProcessPool, work: Work, output: Output) -> None:
        self._pool = pool
        self._work = work
        self._output = output
        self._run = uuid.uuid4().hex
        self._scheduler = scheduler_of(pool.dispatcher, self._run)
        self._readers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        work = self._work
        opening = self._pool.dispatcher.open(
            self._run,
            work.tasks,
            work.expects_tasks,
            self._pool.size,
            work.job.retry.stall_timeout_s,
            spent=work.spent,
            rules=work.start_rules(),
        )
        self._pool.call(opening)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close_run(self._run)

    def start_replicas(self) -> None:
        self._pool.call(self._pool.invite(self._run, self._visit))

    def prepare(self, items: list[WorkItem]) -> None:
        reader = threading.Thread(target=self._read, args=(items,), name="reader", daemon=True)
        self._readers.append(reader)
        reader.start()

    def close_input(self) -> None:
        self._pool.call(self._scheduler.close_input())

    def updates(self) -> Iterator[StatusUpdate]:
        """Once nothing runs, yields a last update, and ends unless the driver then starts work."""
        was_running = True
        while was_running or self._is_running():
            was_running = self._is_running()
            update = self._pool.call(self._scheduler.next_update())
            if self._pool.error and not update.failure:
                update.failure = Failure(f"The replica failed. {describe(self._pool.error)}")
            yield update

    def stop(self) -> Spending | None:
        try:
            return self._pool.call(self._scheduler.stop(SAVE_S), SAVE_S + _SHUTDOWN_TIMEOUT_S)
        except TimeoutError:
            return None

    async def _visit(self, replica: Replica, run: str) -> None:
        worker = replica.worker(self._work.job, self._output, self._work.scope, self._scheduler)
        await worker.run(replica.slot, replica.slot, self._work.lease)

    def _read(self, items: list[WorkItem]) -> None:
        work = self._work
        with suppress(RunClosed):
            try:
                for item in items:
                    for manifest in run_work_item(work.job, self._output, work.scope, item):
                        adding = self._scheduler.add_manifest(manifest, work.reads_only)
                        wants_more = self._pool.call(adding)
                        if not wants_more:
                            return
            except Exception as error:
                self._pool.call(self._scheduler.fail(Failure.of(error)))

    def _is_running(self) -> bool:
        return self._pool.is_running or any(reader.is_alive() for reader in self._readers)


@contextmanager
def start(work: Work) -> Iterator[InProcessPipeline]:
    """Runs a pass on one replica of its own."""
    with (
        InProcessPool(EngineConfig(work.job, work.model_revision)) as pool,
        InProcessPipeline(pool, work, Output.open(work.job.output)) as pipeline,
    ):
        yield pipeline


def preview(
    job: Job, revision: str | None, records: list[Record]
) -> Iterator[list[JsonObject] | None]:
    """Yields None while it waits, and then each record's row with its request as it was sent."""
    run = "preview"
    with InProcessPool(EngineConfig(job, revision)) as pool:
        try:
            pool.call(pool.invite(run, PreviewVisit(lambda: job, records)))
            while (outcome := pool.call(pool.dispatcher.outcome(run, POLL_S))) is None:
                if pool.error:
                    raise BatchgenError(f"The replica failed. {describe(pool.error)}")
                yield None
        finally:
            pool.close_run(run)
    yield shown_rows(outcome, records)
