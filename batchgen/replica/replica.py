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
        self.dispatcher = dispatcher
        self.slot = identity.id
        self._identity = identity
        self._node_id = node_id
        self._loop = EngineLoop(EngineHost(build, dispatcher.note_loaded))
        self._visits: dict[str, asyncio.Task[None]] = {}  # of each open run, even once it has ended
        self._unfinished_visits: set[asyncio.Future[Any]] = set()  # even of runs that have closed

    async def run(self) -> None:
        """Returns when the pool no longer needs it, with its engine stopped."""
        engine_loop = asyncio.create_task(self._loop.run())
        try:
            while (runs := await self._next_runs(engine_loop)) is not None:
                self._update_visits(runs)
        finally:
            for visit in self._unfinished_visits:
                visit.cancel()
            await asyncio.gather(*self._unfinished_visits, return_exceptions=True)
            engine_loop.cancel()
            await asyncio.wait([engine_loop])

    def worker(self, job: Job, output: Output, scope: Scope, scheduler: Scheduler) -> Worker:
        identity = replace(self._identity, id=uuid.uuid4().hex[:8])
        return Worker(job, output, scope, scheduler, self._loop, identity, self._node_id)

    async def _next_runs(self, engine_loop: asyncio.Task[None]) -> dict[str, Visit] | None:
        """Waits for `Dispatcher.next_runs`, and meanwhile raises what a visit or the loop raises.

        It asks again whenever a visit ends, since the replica may then be idle.
        """
        while True:
            is_idle = not self._unfinished_visits
            asking = asyncio.ensure_future(self.dispatcher.next_runs(list(self._visits), is_idle))
            try:
                ended, _ = await asyncio.wait(
                    [asking, engine_loop, *self._unfinished_visits],
                    return_when=asyncio.FIRST_COMPLETED,
                )
            finally:
                asking.cancel()
            self._unfinished_visits -= ended
            for task in ended - {asking}:
                if not task.cancelled():
                    task.result()
            if asking in ended:
                return asking.result()

    def _update_visits(self, runs: dict[str, Visit]) -> None:
        for closed_run in self._visits.keys() - runs.keys():
            self._visits.pop(closed_run).cancel()
        for new_run in runs.keys() - self._visits.keys():
            visit = asyncio.create_task(self._visit(runs[new_run], new_run))
            self._visits[new_run] = visit
            self._unfinished_visits.add(visit)

    async def _visit(self, visit: Visit, run: str) -> None:
        """One job's trouble, such as a missing bucket, must not end an engine that others use."""
        with suppress(RunClosed):
            try:
                await visit(self, run)
            except RunClosed:
                raise
            except Exception as error:
                await scheduler_of(self.dispatcher, run).fail(Failure.of(error))


class _SchedulerProxy:
    """Passes each call of a method through the dispatcher, to one run's scheduler."""

    def __init__(self, dispatcher: Dispatcher, run: str) -> None:
        self._dispatcher = dispatcher
        self._run = run

    def __getattr__(self, method: str) -> Any:
        return partial(self._dispatcher.call, self._run, method)


def scheduler_of(dispatcher: Dispatcher, run: str) -> Scheduler:
    return cast(Scheduler, _SchedulerProxy(dispatcher, run))
