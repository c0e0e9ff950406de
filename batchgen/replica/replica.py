"""Runs one replica: one engine, and a worker for each run that is on its pool."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from batchgen.engines.base import Engine
from batchgen.errors import Failure
from batchgen.replica.host import EngineHost
from batchgen.replica.loop import EngineLoop
from batchgen.replica.worker import Worker
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler.dispatcher import Dispatcher, RunClosed
from batchgen.scheduler.scheduler import Scheduler
from batchgen.spec.job import Job
from batchgen.state.documents import Scope
from batchgen.state.output import Output

# What a replica does for a run. It is given the replica, and the run's name.
Visit = Callable[["Replica", str], Awaitable[None]]


class Replica:
    def __init__(
        self,
        dispatcher: Dispatcher,
        build: Callable[[], Engine],
        identity: ReplicaStatus,
        node_id: str = "",
    ) -> None:
        """The `identity`'s id names its slot, a place in the pool that outlives this process."""
        self.dispatcher, self.slot = dispatcher, identity.id
        self._identity, self._node_id = identity, node_id
        self._loop = EngineLoop(EngineHost(build, dispatcher.note_loaded))

    async def run(self) -> None:
        """Returns when the pool no longer needs it, with its engine stopped."""
        visits: dict[str, asyncio.Task[None]] = {}
        under_way: set[asyncio.Future[Any]] = set()  # with those of closed runs, until they end
        engine_loop = asyncio.create_task(self._loop.run())
        try:
            while True:
                asking = asyncio.ensure_future(self.dispatcher.next_runs([*visits], not under_way))
                try:
                    ended, _ = await asyncio.wait(
                        [asking, engine_loop, *under_way], return_when="FIRST_COMPLETED"
                    )
                finally:
                    asking.cancel()
                under_way -= ended
                for visit in ended - {asking}:
                    if not visit.cancelled():
                        visit.result()
                if asking not in ended:
                    continue
                if (runs := asking.result()) is None:
                    return
                for run in visits.keys() - runs.keys():
                    visits.pop(run).cancel()
                for run in runs.keys() - visits.keys():
                    visits[run] = asyncio.create_task(self._visit(runs[run], run))
                    under_way.add(visits[run])
        finally:
            for visit in under_way:
                visit.cancel()
            await asyncio.gather(*under_way, return_exceptions=True)
            engine_loop.cancel()
            await asyncio.wait([engine_loop])

    def worker(self, job: Job, output: Output, scope: Scope, scheduler: Scheduler) -> Worker:
        identity = replace(self._identity, id=uuid.uuid4().hex[:8])
        return Worker(job, output, scope, scheduler, self._loop, identity, self._node_id)

    async def _visit(self, visit: Visit, run: str) -> None:
        """One job's trouble, such as a missing bucket, must not end an engine that others use."""
        with suppress(RunClosed):
            try:
                await visit(self, run)
            except RunClosed:
                raise
            except Exception as error:
                await scheduler_of(self.dispatcher, run).fail(Failure.of(error))


class _OfRun:
    def __init__(self, dispatcher: Dispatcher, run: str) -> None:
        self._dispatcher, self._run = dispatcher, run

    def __getattr__(self, method: str) -> Any:
        return partial(self._dispatcher.call, self._run, method)


def scheduler_of(dispatcher: Dispatcher, run: str) -> Scheduler:
    return cast(Scheduler, _OfRun(dispatcher, run))
