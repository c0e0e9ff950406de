"""Does one job's part in the search for a poison record, and keeps that search in the journal.

A replica may die with its engine, so a trial's requests are named there before they are sent.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from batchgen.records import ErrorCode, Result
from batchgen.replica.request_queue import RequestQueue
from batchgen.replica.settling import Finish
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.state.journal import Notes

# A suspect is a poison record once it has been the only suspect in two deaths of its engine. It
# takes three if the cause is less certain: its whole replica died, or other requests ran beside it.
CERTAIN_BLAME = 3
UNCERTAIN_BLAME = 2
POISON_BLAME = 6
# A task on which this many replicas have died may hold a record that kills them.
SUSPICIOUS_DEATHS = 2

REPLICA_DIED = "The replica's process died."

Item = TypeVar("Item")


def next_trials(suspects: list[PendingRequest], blame: int) -> list[list[PendingRequest]]:
    """Returns the batches to try next, after the suspects were in flight at a death.

    Several suspects are halved. One alone gets the blame, and is tried again unless that makes it
    a poison record. Every search uses this.
    """
    if len(suspects) > 1:
        return halves(suspects)
    for suspect in suspects:
        suspect.blame += blame
    return [[suspect] for suspect in suspects if suspect.blame < POISON_BLAME]


def halves(items: list[Item]) -> list[list[Item]]:
    middle = len(items) // 2
    return [items[:middle], items[middle:]]


def poison_result(pending: PendingRequest, cause: str) -> Result:
    message = f"The engine died or hung each time it ran this record alone. {cause}"
    return Result.error(ErrorCode.ENGINE_CRASH, message, pending.attempts + 2)


class Suspects:
    def __init__(
        self,
        queue: RequestQueue,
        finish: Finish,
        save: Callable[[], Awaitable[None]],
        in_background: Callable[[Awaitable[None]], "asyncio.Task[None]"],
    ) -> None:
        self._queue = queue
        self._finish = finish
        self._save = save
        self._in_background = in_background
        self._noted_tasks: set[OpenTask] = set()
        self._saving: asyncio.Task[None] | None = None

    @property
    def are_saved(self) -> bool:
        return self._saving is None or self._saving.done()

    def start_trial(self, suspects: list[PendingRequest]) -> None:
        for pending in suspects:
            pending.is_on_trial = True
        self._queue.trial.extend(suspects)
        self.note(suspects)
        self._saving = self._in_background(self._save())

    def withdraw_trial(self) -> list[PendingRequest]:
        """Returns the requests of the trial that have not been sent."""
        unsent = list(self._queue.trial)
        self._queue.trial.clear()
        return unsent

    def release(self, requests: list[PendingRequest]) -> None:
        """Has them sent next, as ordinary requests."""
        for pending in reversed(requests):
            pending.is_on_trial = False
            self._queue.put_back(pending)

    def narrow(
        self, suspects: list[PendingRequest], blame: int, cause: str
    ) -> list[list[PendingRequest]]:
        """Returns the next trials after a death. A poison record that is found is failed."""
        trials = next_trials(suspects, blame)
        if suspects and not trials:
            self._finish(suspects, [poison_result(suspects[0], cause)])
        return trials

    def note(self, suspects: list[PendingRequest]) -> None:
        """Marks them in their tasks' notes, in place of earlier ones."""
        tasks = {pending.task for pending in suspects}
        for task in tasks | self._noted_tasks:
            positions = [pending.position for pending in suspects if pending.task is task]
            blame = {pending.position: pending.blame for pending in task.requests if pending.blame}
            task.notes = Notes(positions, blame)
        self._noted_tasks = tasks

    def forget(self, task: OpenTask) -> None:
        self._noted_tasks.discard(task)
