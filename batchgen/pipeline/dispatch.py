"""Who holds which task. Plain bookkeeping, which the board serves."""

from collections import Counter

from batchgen.replica.replica import Assignment
from batchgen.state.documents import TaskRef

_ROWS_PER_REPLICA = 32


def bundle(tasks: list[TaskRef], backlog: int, replicas: int) -> list[list[TaskRef]]:
    """The tasks as Ray Data rows, each of which costs the driver several kilobytes.

    A replica works only while it has a row, so tasks share one only when the `backlog` of
    unfinished tasks leaves plenty for every replica.
    """
    size = max(1, backlog // (_ROWS_PER_REPLICA * replicas))
    return [tasks[n : n + size] for n in range(0, len(tasks), size)]


class Dispatch:
    """Any replica may take any offered task, so none waits behind a busy or a dead one."""

    def __init__(self) -> None:
        self._waiting: dict[str, TaskRef] = {}
        self._held: dict[str, tuple[str, TaskRef]] = {}
        self._done: set[str] = set()
        self._losses: Counter[str] = Counter()

    def offer(self, task: TaskRef) -> None:
        """Ray offers a task again when it restarts a replica; once is enough."""
        if task.name not in self._done and task.name not in self._held:
            self._waiting[task.name] = task

    def is_waiting(self, task: TaskRef) -> bool:
        return task.name in self._waiting

    def holds(self, replica: str) -> bool:
        return any(holder == replica for holder, _ in self._held.values())

    def has_nothing_for(self, replica: str) -> bool:
        return not self._waiting and not self.holds(replica)

    def take(self, replica: str) -> Assignment | None:
        if not self._waiting:
            return None
        task = self._waiting.pop(next(iter(self._waiting)))
        self._held[task.name] = replica, task
        return Assignment(task, self._losses[task.name])

    def done(self, name: str) -> None:
        self._done.add(name)
        self._held.pop(name, None)
        self._waiting.pop(name, None)

    def lose(self, replica: str) -> None:
        """Its tasks go to the front of the queue."""
        lost = {name: task for name, (holder, task) in self._held.items() if holder == replica}
        for name in lost:
            del self._held[name]
        self._losses.update(lost.keys())
        self._waiting = lost | self._waiting
