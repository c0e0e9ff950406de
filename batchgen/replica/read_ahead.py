"""Fetches a replica's next tasks before it needs them, within a bound on memory."""

import asyncio
from collections.abc import Awaitable, Callable

from batchgen.replica.tasks import OpenTask
from batchgen.scheduler.messages import Assignment
from batchgen.state.documents import TaskRef
from batchgen.state.tally import PartInfo

MAX_BYTES = 32 << 20
MAX_TASKS = 256
_MAX_AT_ONCE = 8

Fetch = Callable[[TaskRef], Awaitable[OpenTask | PartInfo]]


class ReadAhead:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._reserved: list[TaskRef] = []
        self._fetches: dict[str, asyncio.Future[OpenTask | PartInfo]] = {}
        self._sizes: dict[str, int] = {}  # of those that have arrived
        self._largest = 0

    @property
    def wanted(self) -> int:
        """Returns how many tasks to have reserved: a few more than it has begun to fetch."""
        return min(MAX_TASKS, len(self._fetches) + _MAX_AT_ONCE)

    async def open(self, assignment: Assignment) -> OpenTask | PartInfo:
        """Returns the assigned task, and goes on with those that are reserved behind it."""
        self._reserved = assignment.ahead
        fetch = None
        if assignment.was_reserved:
            fetch = self._fetches.pop(assignment.task.name, None)
        if fetch is None:
            fetch = asyncio.ensure_future(self._fetch(assignment.task))
        self._forget_unreserved()
        self._fetch_more()
        task = await fetch
        if not self._largest:  # the first size that is known may allow more fetches
            self._largest = _size(task)
            self._fetch_more()
        return task

    def close(self) -> None:
        self._reserved = []
        for fetch in self._fetches.values():
            fetch.cancel()
        self._fetches.clear()

    def _forget_unreserved(self) -> None:
        """Other replicas may have taken over some of the tasks that it has fetched."""
        reserved_names = {ref.name for ref in self._reserved}
        for name in self._fetches.keys() - reserved_names:
            self._fetches.pop(name).cancel()
        self._sizes = {name: size for name, size in self._sizes.items() if name in self._fetches}

    def _fetch_more(self) -> None:
        """A task on its way counts as the largest so far. One is fetched whatever its size."""
        arrived_bytes = sum(self._sizes.values())
        bytes_each = self._largest or MAX_BYTES
        unfetched = self._reserved[len(self._fetches) :]
        for ref in unfetched:
            on_the_way = len(self._fetches) - len(self._sizes)
            needed_bytes = arrived_bytes + (on_the_way + 1) * bytes_each
            is_full = on_the_way >= _MAX_AT_ONCE or needed_bytes > MAX_BYTES
            if is_full and self._fetches:
                return
            self._fetches[ref.name] = asyncio.ensure_future(self._fetch_ahead(ref))

    async def _fetch_ahead(self, ref: TaskRef) -> OpenTask | PartInfo:
        task = await self._fetch(ref)
        self._largest = max(self._largest, _size(task))
        if ref.name in self._fetches:
            self._sizes[ref.name] = _size(task)
        self._fetch_more()
        return task


def _size(task: OpenTask | PartInfo) -> int:
    return task.size if isinstance(task, OpenTask) else 0
