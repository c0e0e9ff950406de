"""Journals the results of a replica's tasks, and publishes each task once it is complete."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace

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
# Writing a task takes a few times its size, so large ones take turns.
_LARGE_BYTES = 8 << 20
_MAX_LARGE_AT_ONCE = 2


class Publisher:
    def __init__(
        self, storage: StorageThreads, published: Callable[[str, PartInfo], Awaitable[None]]
    ) -> None:
        self._storage, self._published = storage, published
        self._open: dict[OpenTask, Tally] = {}  # with what each has finished so far
        self._saving: dict[OpenTask, asyncio.Lock] = {}
        self._complete: asyncio.Queue[OpenTask] = asyncio.Queue()
        self._complete_bytes = 0
        self._sizes: dict[OpenTask, int] = {}
        self._running_bytes = 0
        self._large_writes = asyncio.Semaphore(_MAX_LARGE_AT_ONCE)
        self.has_room, self.can_run_more = asyncio.Event(), asyncio.Event()
        self.has_room.set()
        self.can_run_more.set()

    def unpublished(self) -> dict[str, Tally]:
        return {task.ref.name: replace(tally) for task, tally in self._open.items()}

    def add(self, task: OpenTask) -> None:
        self._open[task], self._saving[task] = Tally(), asyncio.Lock()
        self._open[task].count(task.results)
        self._sizes[task] = task.size
        self._add_running_bytes(self._sizes[task])
        self._queue_if_complete(task)

    def finish(
        self, task: OpenTask, requests: list[PendingRequest], results: list[Result]
    ) -> list[Result]:
        """Returns a result for each record that they stand for."""
        rows = task.finish(requests, results)
        self._open[task].count(rows)
        size = size_of(rows)
        self._sizes[task] += size
        self._running_bytes += size
        self._queue_if_complete(task)
        return rows

    def drop(self, names: list[str]) -> list[OpenTask]:
        """Forgets those of the named tasks that are incomplete, and returns them."""
        dropped = [task for task in self._open if task.left and task.ref.name in names]
        for task in dropped:
            del self._open[task], self._saving[task]
            self._add_running_bytes(-self._sizes.pop(task))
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

    def _turn_to_write(self, task: OpenTask) -> AbstractAsyncContextManager[None]:
        return self._large_writes if self._sizes.get(task, 0) > _LARGE_BYTES else nullcontext()

    def _queue_if_complete(self, task: OpenTask) -> None:
        if not task.left:
            self._complete.put_nowait(task)
            self._add_running_bytes(-self._sizes[task])
            self._complete_bytes += self._sizes[task]
            if self._complete_bytes > MAX_BYTES:
                self.has_room.clear()

    async def _keep_publishing(self) -> None:
        while True:
            await self._publish(await self._complete.get())

    async def _publish(self, task: OpenTask) -> None:
        async with self._saving[task], self._turn_to_write(task):
            part = await self._storage.run(task.publish)
            del self._open[task], self._saving[task]
        task.close()
        self._complete_bytes -= self._sizes.pop(task)
        if self._complete_bytes <= MAX_BYTES:
            self.has_room.set()
        await self._published(task.ref.name, part)

    async def _keep_journal(self) -> None:
        while True:
            await asyncio.gather(asyncio.sleep(JOURNAL_INTERVAL_S), asyncio.shield(self.save()))

    async def _save(self, task: OpenTask) -> None:
        if lock := self._saving.get(task):
            async with lock, self._turn_to_write(task):
                if task in self._open and (unsaved := task.take_unsaved()):
                    await self._storage.run(task.save, *unsaved)
