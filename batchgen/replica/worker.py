"""Does one job's work on a replica: it takes tasks, has them answered, and reports."""

import asyncio
import itertools
import math
import operator
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from batchgen.engines import seeds
from batchgen.errors import Failure, StorageError
from batchgen.records import ErrorCode, Result
from batchgen.replica.active_job import ActiveJob
from batchgen.replica.budget import Budget
from batchgen.replica.loop import EngineLoop
from batchgen.replica.programs import Programs
from batchgen.replica.publisher import Publisher
from batchgen.replica.read_ahead import ReadAhead
from batchgen.replica.restarts import EngineUnusable
from batchgen.replica.storage_threads import StorageThreads
from batchgen.replica.tasks import OpenTask, PendingRequest, open_task
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler import policy
from batchgen.scheduler.messages import Report
from batchgen.scheduler.scheduler import Scheduler
from batchgen.spec.job import Job
from batchgen.state import lease
from batchgen.state.documents import Scope
from batchgen.state.output import Output
from batchgen.state.spending import Spending
from batchgen.state.tally import PartInfo, Tally

_LEASE_INTERVAL_S = 2.0


class Worker:
    def __init__(
        self,
        job: Job,
        output: Output,
        scope: Scope,
        scheduler: Scheduler,
        loop: EngineLoop,
        identity: ReplicaStatus,
        node_id: str = "",
    ) -> None:
        self._job = job
        self._output = output
        self._scheduler = scheduler
        self._loop = loop
        self._identity = identity
        self._node_id = node_id
        self._lease_number = 0
        self._is_idle = False  # after a failed start of its replica
        self._storage = storage = StorageThreads()
        self._read_ahead = ReadAhead(lambda ref: storage.run(open_task, output, ref, scope))
        self._publisher = Publisher(storage, self._published)
        self._budget = Budget(job, identity.gpus, self._report, self._store_spending)
        self._active = ActiveJob(
            job, loop, self._budget, self._finish, self._publisher.save, self._next_seed
        )
        self._programs = None
        if job.request.program:
            self._programs = Programs(job, loop.host, self._active, self._finish_record)
        self._intake = self._programs or self._active
        self._active.meter.runs_program = lambda: bool(
            self._programs and self._programs.has_open_records
        )
        self._finished = Tally()
        self._direct = 0
        self._last_answer_at: float | None = None
        self._driver_heard_at = time.monotonic()
        self.is_superseded = False

    async def run(self, slot: str, actor: Any, lease_number: int) -> None:
        """Works until it is dismissed, fails or is superseded, and saves what it has finished.

        `slot` and `actor` are as for `Scheduler.join`.
        """
        name, self._lease_number = self._identity.id, lease_number
        pause_s = await self._scheduler.join(slot, actor, self.report())
        work = asyncio.create_task(self._work(pause_s))
        dismissal = asyncio.ensure_future(self._scheduler.until_dismissed(name))
        try:
            await asyncio.wait([work, dismissal], return_when=asyncio.FIRST_COMPLETED)
            error = work.exception() if work.done() else dismissal.exception()
            work.cancel()
            self._loop.remove(self._active)
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            unusable = error.failure if isinstance(error, EngineUnusable) else None
            told = [self._scheduler.fail(Failure.of(error))] if error and not unusable else []
            await asyncio.gather(self._save(), *map(_unless_silent, told))
            if await _unless_silent(self._scheduler.leave(self._news(), unusable)):
                await asyncio.Future()  # its end would give up its place in the pool
        finally:
            dismissal.cancel()
            self._read_ahead.close()
            if not work.cancelling():
                work.cancel()
            self._loop.remove(self._active)
            await asyncio.wait([work])
            await self._storage.close()

    def report(self) -> Report:
        host = self._loop.host
        active = self._active
        self._budget.count_time((not host.is_reserving) / max(1, len(self._loop.jobs)))
        state = "idle after a failed start" if self._is_idle else active.state
        if self._storage.is_out:
            state += ", but storage is not answering"
        status = replace(
            self._identity,
            state=state,
            in_flight=active.queue.in_flight,
            records=self._finished.records,
            failures=self._finished.records - self._finished.ok,
            prompt_tokens=self._finished.prompt_tokens,
            completion_tokens=self._finished.completion_tokens,
            restarts=active.restarts.count,
            first_request_at=active.first_request_at,
            last_answer_at=self._last_answer_at,
            direct=self._direct,
            served=self._finished.records - self._direct,
            recomputed_tokens=active.recomputed_tokens,
            limited_s=dict(active.meter.seconds),
            trouble=active.errors.describe(active.max_in_flight),
            is_throttled=active.errors.is_throttled,
        )
        starting_since = None if self._is_idle else host.starting_since
        return Report(
            status,
            self._publisher.unpublished(),
            active.rates.latency_s([*active.queue.sent, *active.queue.judged]),
            active.stalled_s,
            self._budget.spent(),
            self._budget.in_flight(),
            starting_since and time.monotonic() - starting_since,
            (self._node_id, *host.nodes),
            active.rates.measure(active.queue.sent),
        )

    def _news(self) -> Report:
        """Returns a report with what the program has printed, which is told only once."""
        return replace(
            self.report(), printed=self._programs.take_printed() if self._programs else ""
        )

    async def _next_seed(self) -> int | None:
        if seeds.chosen_seed(self._job) is None:
            return None
        start = await self._scheduler.number_start()
        return seeds.derived_seed(self._job, (self._lease_number, *start))

    async def _pinned_job(self) -> Job:
        state = await self._storage.run(self._output.read_job)
        return self._job.at_commit(state.model_revision if state else None)

    async def _work(self, pause_s: float) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._use_engine(pause_s))
            if self._programs:
                group.create_task(self._programs.run(self._pinned_job))
            group.create_task(self._take_tasks())
            group.create_task(self._publisher.run())
            group.create_task(self._keep_reporting())
            group.create_task(self._watch_lease(self._lease_number))

    async def _use_engine(self, pause_s: float) -> None:
        """Raises what ends the job's part in the engine's loop."""
        if pause_s:
            self._is_idle = True
            await (asyncio.sleep(pause_s) if pause_s < math.inf else asyncio.Future())
            self._is_idle = False
        self._loop.add(self._active)
        raise await asyncio.shield(self._active.failure)

    async def _save(self) -> None:
        with suppress(StorageError):
            await self._publisher.save()

    async def _take_tasks(self) -> None:
        await self._active.has_engine.wait()
        meter, name = self._active.meter, self._identity.id
        while True:
            await self._intake.wants_task.wait()
            meter.intake = "engine"
            await self._publisher.can_run_more.wait()
            meter.intake = "storage"
            await self._publisher.has_room.wait()
            meter.intake = "reading"
            if (assignment := await self._scheduler.take(name, self._read_ahead.wanted)) is None:
                return
            if self._active.pacer.is_on:  # its share of the rate is known only once it is counted
                await self._report()
            meter.intake = "storage"
            task = await self._read_ahead.open(assignment)
            if isinstance(task, PartInfo):
                await self._published(assignment.task.name, task)
                continue
            task.start()
            self._publisher.add(task)
            if task.left:
                self._intake.add(task, assignment.deaths)

    def _finish(self, requests: list[PendingRequest], results: list[Result]) -> None:
        # An engine that dies on every record must end the job, not quarantine them all.
        if results[0].error_code != ErrorCode.ENGINE_CRASH or requests[0].task.round:
            self._active.restarts.note_answer()
        if self._programs:
            for pending, result in zip(requests, results, strict=True):
                assert pending.answered
                pending.answered(result)
            return
        start = 0
        for task, run in itertools.groupby(requests, operator.attrgetter("task")):
            some = list(run)
            self._finish_records(task, some, results[start : start + len(some)])
            start += len(some)

    def _finish_record(self, pending: PendingRequest, result: Result) -> None:
        self._finish_records(pending.task, [pending], [result])

    def _finish_records(
        self, task: OpenTask, requests: list[PendingRequest], results: list[Result]
    ) -> None:
        self._finished.count(self._publisher.finish(task, requests, results))
        self._budget.failed_records = self._finished.records - self._finished.ok
        self._direct += sum([1 + len(pending.duplicates) for pending in requests if pending.direct])
        self._last_answer_at = time.time()

    async def _store_spending(self, spent: Spending) -> None:
        url = f"{self._output.spent}/{self._lease_number:08}.{self._identity.id}.json"
        await self._storage.run(self._output.storage.put, url, msgspec.json.encode(spent))

    async def _published(self, name: str, part: PartInfo) -> None:
        await self._scheduler.done(name, part, self._news())

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(await self._report())

    async def _report(self) -> float:
        """Returns how long to wait before the next report."""
        reply = await self._scheduler.report(report := self._news())
        self._driver_heard_at = time.monotonic() - reply.driver_silent_s
        self._active.pacer.share_among(reply.ready_replicas)
        for task in self._publisher.drop(reply.dropped):
            self._intake.drop(task)
            task.close()
        self._budget.learn(reply.spent, report.spent, reply.ready_replicas)
        return reply.next_report_s

    async def _watch_lease(self, number: int) -> None:
        """A live driver watches the lease itself. This frees the GPUs of a frozen one."""
        while True:
            await asyncio.sleep(_LEASE_INTERVAL_S)
            if time.monotonic() - self._driver_heard_at > policy.SILENCE_S:
                with suppress(StorageError):  # the journal meets the same trouble, and reports it
                    standing = await self._storage.run(lease.standing, self._output, number)
                    if standing is lease.Standing.SUPERSEDED:
                        self.is_superseded = True
                        raise lease.superseded(self._output)


async def _unless_silent(call: Awaitable[object]) -> object:
    """A replica must be able to end though its scheduler's node is frozen."""
    with suppress(TimeoutError):
        async with asyncio.timeout(policy.SILENCE_S):
            return await call
    return None
