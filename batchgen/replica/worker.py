"""Does one job's work on a replica: it takes tasks, has them answered, and reports."""

import asyncio
import itertools
import math
import operator
import time
import uuid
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
from batchgen.replica.programs import ProgramRunner
from batchgen.replica.publisher import Publisher
from batchgen.replica.read_ahead import ReadAhead
from batchgen.replica.restarts import EngineUnusable
from batchgen.replica.storage_threads import StorageThreads
from batchgen.replica.tasks import OpenTask, PendingRequest, open_task
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler import policy
from batchgen.scheduler.messages import Assignment, Report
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
        if scope.side_pass:
            output = output.of_side_pass(scope.side_pass.folder)
        self._job = job
        self._output = output
        self._scheduler = scheduler
        self._loop = loop
        self._identity = identity
        self._node_id = node_id
        self._lease_number = 0
        # A replica's id is not enough: it has another worker for each pass of a run.
        self._spending_name = f"{identity.id}-{uuid.uuid4().hex[:8]}"
        self._driver_heard_at = time.monotonic()
        self.is_superseded = False  # another run has taken the lease
        self._is_waiting_to_start = False  # after a failed start in its slot

        storage = StorageThreads()
        self._storage = storage
        self._read_ahead = ReadAhead(lambda ref: storage.run(open_task, output, ref, scope))
        self._publisher = Publisher(storage, self._report_done)
        self._budget = Budget(job, identity.gpus, self._send_report, self._store_spending)
        self._active = ActiveJob(
            job,
            loop,
            self._budget,
            finish=self._finish_requests,
            save=self._publisher.save,
            next_seed=self._next_seed,
        )
        self._program: ProgramRunner | None = None
        # Tasks go to the job's program if it has one, and otherwise straight to the engine's loop.
        self._intake: ActiveJob | ProgramRunner = self._active
        if job.request.program:
            program = ProgramRunner(job, loop.host, self._active, self._finish_record)
            self._program = program
            self._intake = program
            self._active.meter.runs_program = lambda: program.has_open_records

        self._finished = Tally()
        self._direct_records = 0  # that were answered by vLLM's direct path
        self._last_answer_at: float | None = None

    async def run(self, slot: str, actor: Any, lease_number: int) -> None:
        """Works until it is dismissed, fails or is superseded, and saves what it has finished.

        `slot` and `actor` are as for `Scheduler.join`.
        """
        self._lease_number = lease_number
        pause_s = await self._scheduler.join(slot, actor, self.report())
        work = asyncio.create_task(self._work(pause_s))
        dismissal = asyncio.ensure_future(self._scheduler.until_dismissed(self._identity.id))
        try:
            await asyncio.wait([work, dismissal], return_when=asyncio.FIRST_COMPLETED)
            error = work.exception() if work.done() else dismissal.exception()
            work.cancel()
            self._loop.remove(self._active)
            await self._save_and_leave(error)
        finally:
            dismissal.cancel()
            self._read_ahead.close()
            if not work.cancelling():  # a second cancel would cut its cleaning up short
                work.cancel()
            self._loop.remove(self._active)
            await asyncio.wait([work])
            await self._storage.close()

    def report(self) -> Report:
        self._count_gpu_time()
        active = self._active
        return Report(
            status=self._status(),
            unpublished=self._publisher.unpublished(),
            latency_s=active.rates.latency_s([*active.queue.sent, *active.queue.diagnosing]),
            stalled_s=active.stalled_s,
            spent=self._budget.spent(),
            in_flight=self._budget.in_flight(),
            starting_s=self._starting_s(),
            nodes=(self._node_id, *self._loop.host.nodes),
            rates=active.rates.measure(active.queue.sent),
            warnings=self._engine_warnings(),
        )

    # Its work.

    async def _work(self, pause_s: float) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._use_engine(pause_s))
            if self._program:
                group.create_task(self._program.run(self._pinned_job))
            group.create_task(self._take_tasks())
            group.create_task(self._publisher.run())
            group.create_task(self._keep_reporting())
            group.create_task(self._watch_lease())

    async def _use_engine(self, pause_s: float) -> None:
        """Joins the engine's loop after the pause, and raises the error that ends the job there."""
        if pause_s:
            self._is_waiting_to_start = True
            if pause_s == math.inf:
                await _until_cancelled()
            await asyncio.sleep(pause_s)
            self._is_waiting_to_start = False
            await self._send_report()
        self._loop.add(self._active)
        error = await asyncio.shield(self._active.failure)
        raise error

    async def _take_tasks(self) -> None:
        await self._active.has_engine.wait()
        meter = self._active.meter
        while True:
            await self._intake.wants_task.wait()
            meter.next_task_awaits = "engine"
            await self._publisher.can_run_more.wait()
            meter.next_task_awaits = "storage"
            await self._publisher.has_room.wait()
            meter.next_task_awaits = "reading"
            assignment = await self._scheduler.take(self._identity.id, self._read_ahead.wanted)
            if assignment is None:
                return
            if self._active.pacer.is_on:
                # Its share of the rate depends on the number of replicas, which now includes it.
                await self._send_report()
            meter.next_task_awaits = "storage"
            await self._start_task(assignment)

    async def _start_task(self, assignment: Assignment) -> None:
        task = await self._read_ahead.open(assignment)
        if isinstance(task, PartInfo):  # someone has published it already
            await self._report_done(assignment.task.name, task)
            return
        task.start()
        self._publisher.add(task)
        if task.left:
            self._intake.add(task, assignment.deaths)

    async def _watch_lease(self) -> None:
        """A live driver watches the lease itself. This frees the GPUs of a frozen one."""
        while True:
            await asyncio.sleep(_LEASE_INTERVAL_S)
            if time.monotonic() - self._driver_heard_at <= policy.SILENCE_S:
                continue
            with suppress(StorageError):  # the journal meets the same trouble, and reports it
                standing = await self._storage.run(lease.standing, self._output, self._lease_number)
                if standing is lease.Standing.SUPERSEDED:
                    self.is_superseded = True
                    raise lease.superseded(self._output)

    async def _next_seed(self) -> int | None:
        if seeds.chosen_seed(self._job) is None:
            return None
        start_id = await self._scheduler.next_start_id()
        return seeds.derived_seed(self._job, (self._lease_number, *start_id))

    async def _pinned_job(self) -> Job:
        state = await self._storage.run(self._output.read_job)
        return self._job.at_commit(state.model_revision if state else None)

    async def _store_spending(self, spent: Spending) -> None:
        url = f"{self._output.spent}/{self._lease_number:08}.{self._spending_name}.json"
        await self._storage.run(self._output.storage.put, url, msgspec.json.encode(spent))

    # Results.

    def _finish_requests(self, requests: list[PendingRequest], results: list[Result]) -> None:
        # Failing a poison record is not an answer, so that an engine which dies on every record
        # ends the job. In a retry's round it is one, since all that is left may be such records.
        is_poison_record = results[0].error_code == ErrorCode.ENGINE_CRASH
        is_retry = requests[0].task.round > 0
        if is_retry or not is_poison_record:
            self._active.restarts.note_answer()

        if self._program:
            for pending, result in zip(requests, results, strict=True):
                assert pending.on_result
                pending.on_result(result)
            return
        start = 0
        for task, group in itertools.groupby(requests, operator.attrgetter("task")):
            task_requests = list(group)
            end = start + len(task_requests)
            self._finish_records(task, task_requests, results[start:end])
            start = end

    def _finish_record(self, pending: PendingRequest, result: Result) -> None:
        self._finish_records(pending.task, [pending], [result])

    def _finish_records(
        self, task: OpenTask, requests: list[PendingRequest], results: list[Result]
    ) -> None:
        rows = self._publisher.finish(task, requests, results)
        self._finished.count(rows)
        self._budget.failed_records = self._finished.records - self._finished.ok
        self._direct_records += sum(
            [1 + len(pending.duplicates) for pending in requests if pending.direct]
        )
        self._last_answer_at = time.time()

    # Leaving.

    async def _save_and_leave(self, error: BaseException | None) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        start_failure = None
        duties: list[Awaitable[object]] = [self._save()]
        if isinstance(error, EngineUnusable):  # the job may go on with other replicas
            start_failure = error.failure
        elif error is not None:
            duties.append(_with_timeout(self._scheduler.fail(Failure.of(error))))
        await asyncio.gather(*duties)

        leaving = self._scheduler.leave(self._report_with_printed(), start_failure)
        must_await_restart = await _with_timeout(leaving)
        if must_await_restart:
            await _until_cancelled()  # to return would give up its slot in the pool

    async def _save(self) -> None:
        with suppress(StorageError):
            await self._publisher.save()

    # Reports.

    async def _keep_reporting(self) -> None:
        while True:
            wait_s = await self._send_report()
            await asyncio.sleep(wait_s)

    async def _send_report(self) -> float:
        """Acts on the scheduler's reply, and returns how long to wait before the next report."""
        report = self._report_with_printed()
        reply = await self._scheduler.report(report)
        self._driver_heard_at = time.monotonic() - reply.driver_silent_s
        self._active.pacer.share_among(reply.ready_replicas)
        for task in self._publisher.drop(reply.dropped):
            self._intake.drop(task)
            task.close()
        self._budget.update_total(reply.spent, report.spent, reply.ready_replicas)
        return reply.next_report_s

    async def _report_done(self, task_name: str, part: PartInfo) -> None:
        await self._scheduler.done(task_name, part, self._report_with_printed())

    def _report_with_printed(self) -> Report:
        """The report must reach the scheduler: no later one repeats what the program printed."""
        report = self.report()
        if self._program:
            return replace(report, printed=self._program.take_printed())
        return report

    def _count_gpu_time(self) -> None:
        """The jobs on a replica pay equal shares, and nothing while it still waits for its GPUs."""
        if self._loop.host.is_reserving:
            self._budget.count_time(share=0)
        else:
            self._budget.count_time(share=1 / max(1, len(self._loop.jobs)))

    def _status(self) -> ReplicaStatus:
        active = self._active
        state = "idle after a failed start" if self._is_waiting_to_start else active.state
        if self._storage.has_outage:
            state += ", but storage is not answering"
        return replace(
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
            direct=self._direct_records,
            served=self._finished.records - self._direct_records,
            recomputed_tokens=active.recomputed_tokens,
            limited_s=dict(active.meter.seconds),
            trouble=active.errors.describe(active.max_in_flight),
            is_throttled=active.errors.is_throttled,
        )

    def _engine_warnings(self) -> list[str]:
        engine = self._loop.host.engine
        if engine is None:
            return []
        return engine.summary_warnings(self._job)

    def _starting_s(self) -> float | None:
        """A start may block this process at once, so it is reported from when it is due."""
        host = self._loop.host
        if self._is_waiting_to_start or host.is_reserving:
            return None
        if host.starting_since is not None:
            return time.monotonic() - host.starting_since
        return None if host.engine else 0


async def _with_timeout(call: Awaitable[object]) -> object:
    """Returns None if no reply comes. A replica must be able to end with a frozen scheduler."""
    with suppress(TimeoutError):
        async with asyncio.timeout(policy.SILENCE_S):
            return await call
    return None


async def _until_cancelled() -> None:
    await asyncio.Future()
