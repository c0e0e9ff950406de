"""Keeps track of who has which task. Handing one out costs the same in a pool of any size."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from batchgen.scheduler.messages import Assignment
from batchgen.state.documents import TaskRef

# A task that is slow by its nature must not end up on every replica.
MAX_COPIES = 3


@dataclass(slots=True, eq=False)
class _Task:
    ref: TaskRef
    deaths: int = 0
    reserved_for: str | None = None
    runners: set[str] = field(default_factory=set)  # the replicas that have started it


_Tasks = OrderedDict[str, _Task]  # by name, in the order in which they are handed out


class TaskQueue:
    """A task waits, may be reserved for a replica to read ahead, runs, and is done.

    A reservation binds nobody: a replica with nothing else to do takes the task over. Several
    replicas may run one task, because only the first part is kept.
    """

    def __init__(self, pool_size: int) -> None:
        self.pool_size = pool_size
        self._unfinished: dict[str, _Task] = {}

        # The tasks that can be handed out.
        self._waiting = _Tasks()
        self._reserved = _Tasks()
        self._orphaned = _Tasks()  # their replicas are gone
        self._overdue = _Tasks()  # their replicas are stuck
        self._lagging = _Tasks()  # their replicas are far behind

        # These are about replicas.
        self._reserved_for: dict[str, _Tasks] = defaultdict(_Tasks)
        self._running_on: dict[str, dict[str, _Task]] = defaultdict(dict)
        self._stuck: set[str] = set()
        self._behind: set[str] = set()

    def __len__(self) -> int:
        return len(self._unfinished)

    def runs(self, replica: str, name: str) -> bool:
        return name in self._running_on.get(replica, ())

    def is_busy(self, replica: str) -> bool:
        return bool(self._running_on.get(replica))

    def add(self, refs: Iterable[TaskRef]) -> None:
        for ref in refs:
            task = _Task(ref)
            self._unfinished[ref.name] = task
            self._waiting[ref.name] = task

    def has_spare_task(self) -> bool:
        """Tells whether a replica that keeps up might be given a task now."""
        return any((self._orphaned, self._overdue, self._waiting, self._reserved, self._lagging))

    def take(self, replica: str, ahead: int = 0) -> Assignment | None:
        """Starts a task on the replica, and reserves up to `ahead` more for it."""
        if replica in self._stuck:
            return None
        task = self._next_task(replica)
        if task is None:
            return None
        was_reserved = task.reserved_for == replica
        self._dequeue(task)
        task.runners.add(replica)
        self._running_on[replica][task.ref.name] = task
        self._reserve(replica, ahead)
        reserved = [later.ref for later in self._reserved_for[replica].values()]
        return Assignment(task.ref, task.deaths, was_reserved, reserved)

    def done(self, name: str) -> set[str]:
        """Returns the replicas that were running the task."""
        task = self._unfinished.pop(name, None)
        if task is None:
            return set()
        self._dequeue(task)
        for replica in task.runners:
            del self._running_on[replica][name]
        return task.runners

    def remove_replica(self, replica: str, *, blame: bool) -> None:
        """Frees a replica's tasks. With `blame`, its death counts against those it had started."""
        # Its reserved tasks go back to the front of the waiting ones, in their order.
        for task in reversed(list(self._reserved_for[replica].values())):
            self._dequeue(task)
            self._waiting[task.ref.name] = task
            self._waiting.move_to_end(task.ref.name, last=False)
        del self._reserved_for[replica]
        for name, task in self._running_on.pop(replica, {}).items():
            task.runners.remove(replica)
            if blame:
                task.deaths += 1
            if not task.runners:
                self._orphaned[name] = task

    def give_up_shared(self, replica: str) -> None:
        """Takes from a replica each task that another replica, which is not stuck, runs too."""
        running = self._running_on[replica]
        for name, task in list(running.items()):
            working_others = task.runners - self._stuck - {replica}
            if working_others:
                del running[name]
                task.runners.remove(replica)

    def mark(self, stuck: set[str], behind: set[str]) -> None:
        """Offers the tasks of replicas that are stuck or behind to the other replicas.

        It replaces the earlier marks, so a replica that recovers keeps what nobody has taken.
        """
        self._stuck = stuck
        self._behind = behind
        self._overdue = _Tasks()
        self._lagging = _Tasks()
        for replica in sorted(stuck | behind):
            for name, task in self._running_on.get(replica, {}).items():
                working = task.runners - stuck
                if not working:
                    self._overdue[name] = task
                elif working.issubset(behind) and len(working) < MAX_COPIES:
                    self._lagging[name] = task

    def _next_task(self, replica: str) -> _Task | None:
        by_priority = [self._orphaned, self._overdue, self._reserved_for[replica], self._waiting]
        if replica not in self._behind:
            by_priority += [self._reserved, self._lagging]
        for tasks in by_priority:
            for task in tasks.values():
                if replica not in task.runners:
                    return task
        return None

    def _reserve(self, replica: str, ahead: int) -> None:
        """Reserves no more than its share, so that replicas which start later can read ahead."""
        reserved = self._reserved_for[replica]
        other_replicas = self.pool_size - 1
        while len(reserved) < ahead and len(self._waiting) > len(reserved) * other_replicas:
            name, task = self._waiting.popitem(last=False)
            task.reserved_for = replica
            reserved[name] = task
            self._reserved[name] = task

    def _dequeue(self, task: _Task) -> None:
        name = task.ref.name
        for tasks in (self._waiting, self._reserved, self._orphaned, self._overdue, self._lagging):
            tasks.pop(name, None)
        if task.reserved_for:
            del self._reserved_for[task.reserved_for][name]
            task.reserved_for = None
