"""Journals the results of a replica's tasks, and publishes each task once it is complete."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace

from batchgen.records import Result
from batchgen.replica.storage_threads import StorageThreads
from batchgen.replica.tasks import OpenTask, PendingRequest, size_of
from batchgen.state.tally import PartInfo, Tally

JOURNAL_INTERVAL_S = 2.0
# Complete tasks wait in memory for storage. No task is started while they take more than this.
MAX_BYTES = 32 << 20
# Nor is one started while the incomplete ones take more than this, however idle the engine is.
MAX_RUNNING_BYTES = 192 << 20
_MAX_AT_ONCE = 8
# Writing a task takes a few times its size, so only a few large ones are written at once.
_LARGE_BYTES = 8 << 20
_MAX_LARGE_AT_ONCE = 2


@dataclass(slots=True)
class _Progress:
    size: int  # an estimate of the task's bytes in memory
    tally: Tally = field(default_factory=Tally)  # what it has finished so far
    write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # for its journal and its part


class Publisher:
    def __init__(
        self, storage: StorageThreads, on_published: Callable[[str, PartInfo], Awaitable[None]]
    ) -> None:
        self._storage = storage
        self._on_published = on_published
        self._open: dict[OpenTask, _Progress] = {}
        self._complete: asyncio.Queue[OpenTask] = asyncio.Queue()
        self._large_writes = asyncio.Semaphore(_MAX_LARGE_AT_ONCE)

        self._complete_bytes = 0
        self.has_room = asyncio.Event()  # set while those are within `MAX_BYTES`
        self.has_room.set()
        self._running_bytes = 0
        self.can_run_more = asyncio.Event()  # set while those are within `MAX_RUNNING_BYTES`
        self.can_run_more.set()

    def unpublished(self) -> dict[str, Tally]:
        """Returns a copy of each open task's tally."""
        return {task.ref.name: replace(progress.tally) for task, progress in self._open.items()}

    def add(self, task: OpenTask) -> None:
        progress = _Progress(task.size)
        progress.tally.count(task.results)
        self._open[task] = progress
        self._add_running_bytes(progress.size)
        self._queue_if_complete(task)

    def finish(
        self, task: OpenTask, requests: list[PendingRequest], results: list[Result]
    ) -> list[Result]:
        """Returns a result for each of their records, with those of their duplicates."""
        reply_bytes_before = task.replies.size
        rows = task.finish(requests, results)
        progress = self._open[task]
        progress.tally.count(rows)
        size = size_of(rows) + task.replies.size - reply_bytes_before
        progress.size += size
        self._running_bytes += size
        self._queue_if_complete(task)
        return rows

    def drop(self, names: list[str]) -> list[OpenTask]:
        """Forgets those of the named tasks that are incomplete, and returns them."""
        dropped = [task for task in self._open if task.left and task.ref.name in names]
        for task in dropped:
            progress = self._open.pop(task)
            self._add_running_bytes(-progress.size)
        return dropped

    async def run(self) -> None:
        """Runs until it is cancelled or fails. Call `save` afterwards."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_journal())
            for _ in range(_MAX_AT_ONCE):
                group.create_task(self._keep_publishing())

    async def save(self) -> None:
        """Journals everything that has finished and is not in a part."""
        await asyncio.gather(*(self._save(task) for task in list(self._open)))

    def _add_running_bytes(self, size: int) -> None:
        self._running_bytes += size
        if self._running_bytes > MAX_RUNNING_BYTES:
            self.can_run_more.clear()
        else:
            self.can_run_more.set()

    def _limit_large_writes(self, task: OpenTask) -> AbstractAsyncContextManager[None]:
        progress = self._open.get(task)
        if progress and progress.size > _LARGE_BYTES:
            return self._large_writes
        return nullcontext()

    def _queue_if_complete(self, task: OpenTask) -> None:
        if task.left:
            return
        self._complete.put_nowait(task)
        size = self._open[task].size
        self._add_running_bytes(-size)
        self._complete_bytes += size
        if self._complete_bytes > MAX_BYTES:
            self.has_room.clear()

    async def _keep_publishing(self) -> None:
        while True:
            await self._publish(await self._complete.get())

    async def _publish(self, task: OpenTask) -> None:
        progress = self._open[task]
        async with progress.write_lock, self._limit_large_writes(task):
            part = await self._storage.run(task.publish)
            del self._open[task]
        task.close()
        self._complete_bytes -= progress.size
        if self._complete_bytes <= MAX_BYTES:
            self.has_room.set()
        await self._on_published(task.ref.name, part)

    async def _keep_journal(self) -> None:
        while True:
            # A save that has taken its results must write them, even if the worker is stopped.
            await asyncio.gather(asyncio.sleep(JOURNAL_INTERVAL_S), asyncio.shield(self.save()))

    async def _save(self, task: OpenTask) -> None:
        progress = self._open.get(task)
        if progress is None:
            return
        async with progress.write_lock, self._limit_large_writes(task):
            if task not in self._open:  # it was published or dropped meanwhile
                return
            if entry := task.take_unsaved():
                await self._storage.run(task.save, entry)
