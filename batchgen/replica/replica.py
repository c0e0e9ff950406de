"""One replica's work: take tasks, send their records, journal what finishes, publish parts."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from batchgen.engines.base import Engine
from batchgen.records import ErrorCode, Result
from batchgen.replica.limits import Pacer
from batchgen.replica.sender import Sender
from batchgen.replica.supervisor import Supervisor
from batchgen.replica.tasks import OpenTask, PendingRequest, open_task
from batchgen.results.summary import ReplicaStatus
from batchgen.spec.job import Job
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo, Tally

JOURNAL_INTERVAL_S = 2.0
# Finished tasks wait in memory for storage. No new task is taken while this many are waiting, or
# while any is waiting and the worker has no room for one within this many records.
_MOST_PUBLISHING = 8
_MOST_RECORDS = 8192


@dataclass(frozen=True)
class Assignment:
    task: TaskRef
    losses: int = 0  # replicas that died while holding it, in this run


class TaskSource(Protocol):
    async def take(self) -> Assignment:
        """Waits for a task."""

    async def done(self, task: TaskRef, part: PartInfo) -> None: ...


class Worker:
    def __init__(
        self,
        job: Job,
        output: Output,
        scope: Scope,
        source: TaskSource,
        build_engine: Callable[[], Engine],
        replicas: int = 1,
    ) -> None:
        self._output, self._scope, self._source = output, scope, source
        pacer = Pacer(job.engine, replicas)
        self._sender = Sender(job, pacer, self._finish, self.save)
        self.supervisor = Supervisor(job, build_engine, self._sender, pacer)
        self._open: dict[OpenTask, Tally] = {}  # with what each has finished so far
        self._complete: asyncio.Queue[OpenTask] = asyncio.Queue()
        self._saving: dict[OpenTask, asyncio.Lock] = {}
        self._finished = Tally()  # by this worker
        self._direct = self._served = 0
        self._last_answer_at: float | None = None

    async def run(self) -> None:
        """Until it is cancelled or fails. Call `save` afterwards."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self.supervisor.run())
            group.create_task(self._take_tasks())
            group.create_task(self._keep_journal())
            for _ in range(2):
                group.create_task(self._publish_tasks())

    async def save(self) -> None:
        """Journal everything that has finished and is not in a part."""
        await asyncio.gather(*(self._save(task) for task in list(self._open)))

    def status(self, base: ReplicaStatus) -> tuple[ReplicaStatus, dict[str, Tally]]:
        """With the counts of tasks that are not published yet."""
        status = replace(
            base,
            state=self.supervisor.state,
            in_flight=self._sender.in_flight,
            records=self._finished.records,
            failures=self._finished.records - self._finished.ok,
            prompt_tokens=self._finished.prompt_tokens,
            completion_tokens=self._finished.completion_tokens,
            restarts=self.supervisor.restarts,
            first_request_at=self.supervisor.first_request_at,
            last_answer_at=self._last_answer_at,
            direct=self._direct,
            served=self._served,
            limited_s=dict(self.supervisor.meter.seconds),
        )
        return status, {task.ref.name: replace(tally) for task, tally in self._open.items()}

    async def _take_tasks(self) -> None:
        await self.supervisor.loaded.wait()
        meter = self.supervisor.meter
        while True:
            await self._sender.wants_task.wait()
            if self._is_full():
                meter.intake = "storage"
                await self._complete.join()
            meter.intake = "reading"
            given = await self._source.take()
            meter.intake = "storage"
            task = await asyncio.to_thread(open_task, self._output, given.task, self._scope)
            if isinstance(task, PartInfo):
                await self._source.done(given.task, task)
                continue
            self._open[task], self._saving[task] = Tally(), asyncio.Lock()
            for result in task.results:
                _count(self._open[task], result, 1)
            if task.left:
                self._sender.add(task, given.losses)
            else:
                self._complete.put_nowait(task)

    def _is_full(self) -> bool:
        finished = sum(not task.left for task in self._open)
        sizes = [task.ref.records for task in self._open]
        # A task needs room twice: publishing makes a copy of it.
        crowded = sum(sizes) + 2 * max(sizes, default=0) > _MOST_RECORDS
        return finished >= (1 if crowded else _MOST_PUBLISHING)

    def _finish(self, pending: PendingRequest, result: Result) -> None:
        task = pending.task
        task.finish(pending, result)
        _count(self._open[task], result, len(pending.positions))
        _count(self._finished, result, len(pending.positions))
        if pending.direct:
            self._direct += len(pending.positions)
        else:
            self._served += len(pending.positions)
        self._last_answer_at = time.time()
        # An engine that dies on every record must end the job, not quarantine them all.
        if result.error_code != ErrorCode.ENGINE_CRASH or task.round:
            self.supervisor.restarts_without_answer = 0
        if not task.left:
            self._complete.put_nowait(task)

    async def _publish_tasks(self) -> None:
        while True:
            await self._publish(await self._complete.get())
            self._complete.task_done()

    async def _publish(self, task: OpenTask) -> None:
        async with self._saving[task]:
            part = await asyncio.to_thread(task.publish)
            del self._open[task], self._saving[task]
        task.close()
        await self._source.done(task.ref, part)

    async def _keep_journal(self) -> None:
        while True:
            await asyncio.gather(asyncio.sleep(JOURNAL_INTERVAL_S), asyncio.shield(self.save()))

    async def _save(self, task: OpenTask) -> None:
        if lock := self._saving.get(task):
            async with lock:
                if task in self._open and (unsaved := task.take_unsaved()):
                    await asyncio.to_thread(task.save, *unsaved)


def _count(tally: Tally, result: Result, records: int) -> None:
    if result.status == "ok":
        tally.ok += records
    elif result.status == "invalid":
        tally.invalid += records
    else:
        tally.failed += records
    if not result.deduplicated:
        tally.prompt_tokens += result.prompt_tokens or 0
        tally.completion_tokens += result.completion_tokens or 0
        tally.cached_tokens += result.cached_tokens or 0
