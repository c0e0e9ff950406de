"""Does one job's work on a replica: it takes tasks, has them answered, and reports."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from batchgen.engines import seeds
from batchgen.errors import Failure, StorageError
from batchgen.records import ErrorCode, Result
from batchgen.replica.budget import Budget
from batchgen.replica.host import EngineHost
from batchgen.replica.limits import Pacer
from batchgen.replica.programs import Programs
from batchgen.replica.publisher import Publisher
from batchgen.replica.read_ahead import ReadAhead
from batchgen.replica.sender import Sender
from batchgen.replica.storage_threads import StorageThreads
from batchgen.replica.supervisor import EngineUnusable, Supervisor
from batchgen.replica.tasks import PendingRequest, open_task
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
        host: EngineHost,
        identity: ReplicaStatus,
        node_id: str = "",
    ) -> None:
        self._host, self._node_id = host, node_id
        self._output, self._scheduler, self._identity = output, scheduler, identity
        self._storage = storage = StorageThreads()
        self._read_ahead = ReadAhead(lambda ref: storage.run(open_task, output, ref, scope))
        self._publisher = Publisher(storage, self._published)
        self._pacer = Pacer(job.engine)
        self._budget = Budget(job, identity.gpus, self._report, self._store_spending)
        self._lease_number = 0
        self._sender = Sender(job, host.turns, self._finish, self._publisher.save)
        self._supervisor = Supervisor(
            job, host, self._sender, self._pacer, self._budget, self._next_seed
        )
        self._job = job
        self._programs = None
        if job.request.program:
            self._programs = Programs(job, host, self._sender, self._finish)
        self._intake = self._programs or self._sender
        self._supervisor.meter.runs_program = lambda: bool(
            self._programs and self._programs.has_open_records
        )
        self._finished = Tally()
        self._direct = self._served = 0
        self._last_answer_at: float | None = None
        self._driver_heard_at = time.monotonic()
        self.is_superseded = False

    async def run(self, slot: str, actor: Any, lease_number: int) -> None:
        """Works until it is dismissed, fails or is superseded, and saves what it has finished.

        `slot` and `actor` are as for `Scheduler.join`.
        """
        name, self._lease_number = self._identity.id, lease_number
        pause_s = await self._scheduler.join(slot, actor, self.report())
        self._host.turns.sharers.append(self._sender)
        work = asyncio.create_task(self._work(pause_s))
        dismissal = asyncio.ensure_future(self._scheduler.until_dismissed(name))
        try:
            await asyncio.wait([work, dismissal], return_when=asyncio.FIRST_COMPLETED)
            error = work.exception() if work.done() else dismissal.exception()
            work.cancel()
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
            try:
                await asyncio.wait([work])
            finally:
                self._host.turns.leave(self._sender)
            await self._storage.close()

    def report(self) -> Report:
        self._budget.count_time(
            (not self._host.is_reserving) / max(1, len(self._host.turns.sharers))
        )
        outage = ", but storage is not answering" if self._storage.is_out else ""
        status = replace(
            self._identity,
            state=self._supervisor.state + outage,
            in_flight=self._sender.in_flight,
            records=self._finished.records,
            failures=self._finished.records - self._finished.ok,
            prompt_tokens=self._finished.prompt_tokens,
            completion_tokens=self._finished.completion_tokens,
            restarts=self._supervisor.restarts,
            first_request_at=self._supervisor.first_request_at,
            last_answer_at=self._last_answer_at,
            direct=self._direct,
            served=self._served,
            recomputed_tokens=self._supervisor.recomputed_tokens,
            limited_s=dict(self._supervisor.meter.seconds),
            trouble=self._supervisor.errors.describe(self._sender.most_in_flight),
            is_throttled=self._supervisor.errors.is_throttled,
        )
        latency_s, rates = self._sender.speed()
        return Report(
            status,
            self._publisher.unpublished(),
            latency_s,
            self._sender.stalled_s,
            self._budget.spent(),
            self._budget.in_flight(),
            self._supervisor.starting_s,
            (self._node_id, *self._host.nodes),
            rates,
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
            group.create_task(self._supervisor.run(pause_s))
            if self._programs:
                group.create_task(self._programs.run(self._pinned_job))
            group.create_task(self._take_tasks())
            group.create_task(self._publisher.run())
            group.create_task(self._keep_reporting())
            group.create_task(self._watch_lease(self._lease_number))

    async def _save(self) -> None:
        with suppress(StorageError):
            await self._publisher.save()

    async def _take_tasks(self) -> None:
        await self._supervisor.loaded.wait()
        meter, name = self._supervisor.meter, self._identity.id
        while True:
            await self._intake.wants_task.wait()
            meter.intake = "engine"
            await self._publisher.can_run_more.wait()
            meter.intake = "storage"
            await self._publisher.has_room.wait()
            meter.intake = "reading"
            if (assignment := await self._scheduler.take(name, self._read_ahead.wanted)) is None:
                return
            if self._pacer.is_on:  # its share of the rate is known only once it is counted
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

    def _finish(self, pending: PendingRequest, result: Result) -> None:
        # An engine that dies on every record must end the job, not quarantine them all.
        if result.error_code != ErrorCode.ENGINE_CRASH or pending.task.round:
            self._supervisor.restarts_without_answer = 0
        if pending.answered:
            pending.answered(result)
            return
        records = len(pending.positions)
        self._publisher.finish(pending, result)
        self._finished.count(result, records)
        if result.error_code:
            self._budget.failed_records += records
        if pending.direct:
            self._direct += records
        else:
            self._served += records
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
        self._pacer.share_among(reply.ready_replicas)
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
