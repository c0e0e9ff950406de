"""The small actor, beside the driver, through which the stages and the driver talk.

It holds nothing that storage does not: losing it costs a run, never a record.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from batchgen.errors import Failure
from batchgen.pipeline.dispatch import Dispatch
from batchgen.replica.replica import Assignment
from batchgen.replica.supervisor import MOST_FAILED_STARTS, MOST_RESTARTS_WITHOUT_ANSWER
from batchgen.results.summary import ReplicaStatus
from batchgen.run.runner import StatusUpdate
from batchgen.state.documents import Manifest, TaskRef
from batchgen.state.tally import PartInfo, Tally

# Taking a live replica for dead only repeats some work.
SILENCE_S = 10.0


@dataclass
class _Replica:
    status: ReplicaStatus
    heard_at: float
    unpublished: dict[str, Tally] = field(default_factory=dict)


class Board:
    def __init__(self, stored_tasks: int) -> None:
        self._backlog = stored_tasks
        self._dispatch = Dispatch()
        self._changed = asyncio.Condition()
        self._replicas: dict[str, _Replica] = {}
        self._latest: dict[str, str] = {}  # each actor's current replica
        self._replaced: set[str] = set()
        self._failed_starts: Counter[str] = Counter()
        self._fruitless_deaths = 0
        self._news = StatusUpdate()
        self._stopping = asyncio.Event()
        self._saved: set[str] = set()

    # For the stages.

    async def prepared(self, manifest: Manifest) -> int:
        """Returns about how many tasks are unfinished."""
        self._news.manifests.append(manifest)
        self._backlog += len(manifest.tasks)
        return self._backlog

    async def fail(self, failure: Failure) -> None:
        self._news.failure = self._news.failure or failure

    async def join(self, actor: str, status: ReplicaStatus) -> None:
        if earlier := self._latest.get(actor):
            self._replaced.add(earlier)
            self._lose(earlier)
            self._news.restarts += 1
            self._fruitless_deaths += 1
        self._latest[actor] = status.id
        self._failed_starts[actor] += 1
        too_many = MOST_RESTARTS_WITHOUT_ANSWER * len(self._latest)
        if self._failed_starts[actor] > MOST_FAILED_STARTS + 1 or self._fruitless_deaths > too_many:
            await self.fail(
                Failure(
                    "Replicas keep dying with nothing done. Their nodes may be short of memory."
                )
            )
        await self.report(status, {})
        await self._notify()

    async def loaded(self, actor: str) -> None:
        self._failed_starts[actor] = 0

    async def report(self, status: ReplicaStatus, unpublished: dict[str, Tally]) -> None:
        known = self._replicas.get(status.id)
        if status.id not in self._replaced:
            if known and known.status.records < status.records:
                self._fruitless_deaths = 0
            self._replicas[status.id] = _Replica(status, time.monotonic(), unpublished)

    async def offer(self, tasks: list[TaskRef]) -> None:
        """Returns when some replica has taken each of them."""
        for task in tasks:
            self._dispatch.offer(task)
        await self._notify()
        await self._until(lambda: not any(map(self._dispatch.is_waiting, tasks)), None)

    async def take(self, replica: str, wait_s: float) -> Assignment | None:
        taken: list[Assignment] = []

        def try_to_take() -> bool:
            if replica in self._replicas and (found := self._dispatch.take(replica)):
                taken.append(found)
            return bool(taken)

        if await self._until(try_to_take, wait_s):
            await self._notify()
        return taken[0] if taken else None

    async def done(self, name: str, part: PartInfo, status: ReplicaStatus) -> None:
        self._dispatch.done(name)
        self._backlog -= 1
        self._news.parts[name] = part
        known = self._replicas.get(status.id)
        await self.report(status, known.unpublished if known else {})
        await self._notify()

    async def until_idle(self, replica: str, wait_s: float) -> bool:
        return await self._until(lambda: self._dispatch.has_nothing_for(replica), wait_s)

    async def until_stopping(self) -> None:
        await self._stopping.wait()

    async def saved(self, replica: str) -> None:
        self._saved.add(replica)
        await self._notify()

    # For the driver.

    async def news(self) -> StatusUpdate:
        for name, replica in list(self._replicas.items()):
            if time.monotonic() - replica.heard_at > SILENCE_S:
                self._lose(name)
                await self._notify()
        news, self._news = self._news, StatusUpdate(restarts=self._news.restarts)
        news.replicas = [replica.status for replica in self._replicas.values()]
        for replica in self._replicas.values():
            news.unpublished |= replica.unpublished
        return news

    async def stop(self, wait_s: float) -> None:
        """Returns when every replica that holds a task has saved it."""
        self._stopping.set()
        await self._until(
            lambda: all(r in self._saved or not self._dispatch.holds(r) for r in self._replicas),
            wait_s,
        )

    def _lose(self, replica: str) -> None:
        self._replicas.pop(replica, None)
        self._dispatch.lose(replica)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _until(self, condition: Callable[[], bool], wait_s: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s), self._changed:
                return await self._changed.wait_for(condition)
        return False
