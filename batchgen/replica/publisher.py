"""Journals the results of a replica's tasks, and publishes each task once it is complete."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from batchgen.records import Result
from batchgen.replica.storage_threads import StorageThreads
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.state.tally import PartInfo, Tally

JOURNAL_INTERVAL_S = 2.0
# Complete tasks wait in memory for storage. No task is started while they take more than this.
MOST_BYTES = 32 << 20
_MOST_AT_ONCE = 8


class Publisher:
    def __init__(
        self, storage: StorageThreads, published: Callable[[str, PartInfo], Awaitable[None]]
    ) -> None:
        self._storage, self._published = storage, published
        self._open: dict[OpenTask, Tally] = {}  # with what each has finished so far
        self._saving: dict[OpenTask, asyncio.Lock] = {}
        self._complete: asyncio.Queue[tuple[OpenTask, int]] = asyncio.Queue()
        self._complete_bytes = 0
        self.has_room = asyncio.Event()
        self.has_room.set()

    def unpublished(self) -> dict[str, Tally]:
        return {task.ref.name: replace(tally) for task, tally in self._open.items()}

    def add(self, task: OpenTask) -> None:
        self._open[task], self._saving[task] = Tally(), asyncio.Lock()
        for result in task.results:
            self._open[task].count(result, 1)
        self._queue_if_complete(task)

    def finish(self, pending: PendingRequest, result: Result) -> None:
        task = pending.task
        task.finish(pending, result)
        self._open[task].count(result, len(pending.positions))
        self._queue_if_complete(task)

    def drop(self, names: list[str]) -> list[OpenTask]:
        """Forgets those of the named tasks that are incomplete, and returns them."""
        dropped = [task for task in self._open if task.left and task.ref.name in names]
        for task in dropped:
            del self._open[task], self._saving[task]
        return dropped

    async def run(self) -> None:
        """Runs until it is cancelled or fails. Call `save` afterwards."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_journal())
            for _ in range(_MOST_AT_ONCE):
                group.create_task(self._keep_publishing())

    async def save(self) -> None:
        """Journals everything that has finished and is not in a part."""
        await asyncio.gather(*(self._save(task) for task in list(self._open)))

    def _queue_if_complete(self, task: OpenTask) -> None:
        if not task.left:
            self._complete.put_nowait((task, size := task.size))
            self._complete_bytes += size
            if self._complete_bytes > MOST_BYTES:
                self.has_room.clear()

    async def _keep_publishing(self) -> None:
        while True:
            await self._publish(*await self._complete.get())

    async def _publish(self, task: OpenTask, size: int) -> None:
        async with self._saving[task]:
            part = await self._storage.run(task.publish)
            del self._open[task], self._saving[task]
        task.close()
        self._complete_bytes -= size
        if self._complete_bytes <= MOST_BYTES:
            self.has_room.set()
        await self._published(task.ref.name, part)

    async def _keep_journal(self) -> None:
        while True:
            await asyncio.gather(asyncio.sleep(JOURNAL_INTERVAL_S), asyncio.shield(self.save()))

    async def _save(self, task: OpenTask) -> None:
        if lock := self._saving.get(task):
            async with lock:
                if task in self._open and (unsaved := task.take_unsaved()):
                    await self._storage.run(task.save, *unsaved)
