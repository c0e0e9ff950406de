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
    runners: set[str] = field(default_factory=set)


_Line = OrderedDict[str, _Task]


class TaskQueue:
    """A task waits, may be reserved for a replica to read ahead, runs, and is done.

    A reservation binds nobody: a replica with nothing else to do takes the task over. Several
    replicas may run one task, because only the first part is kept.
    """

    def __init__(self, pool_size: int) -> None:
        self._pool_size = pool_size
        self._unfinished: dict[str, _Task] = {}
        self._waiting = _Line()
        self._reserved = _Line()
        self._orphaned = _Line()  # their replicas are gone
        self._overdue = _Line()  # their replicas are stuck
        self._lagging = _Line()  # their replicas are far behind
        self._reserved_for: dict[str, _Line] = defaultdict(_Line)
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
            self._unfinished[ref.name] = self._waiting[ref.name] = _Task(ref)

    def has_spare_task(self) -> bool:
        """Tells whether a replica that keeps up might be given a task now."""
        return any((self._orphaned, self._overdue, self._waiting, self._reserved, self._lagging))

    def take(self, replica: str, ahead: int = 0) -> Assignment | None:
        """Starts a task on the replica, and reserves up to `ahead` more for it."""
        if replica in self._stuck:
            return None
        own = self._reserved_for[replica]
        lines = [self._orphaned, self._overdue, own, self._waiting]
        if replica not in self._behind:
            lines += [self._reserved, self._lagging]
        found = (task for line in lines for task in line.values() if replica not in task.runners)
        if (task := next(found, None)) is None:
            return None
        was_reserved = task.reserved_for == replica
        self._leave_lines(task)
        task.runners.add(replica)
        self._running_on[replica][task.ref.name] = task
        # It reserves no more than its share, so that replicas which start later can read ahead too.
        while len(own) < ahead and len(self._waiting) > len(own) * (self._pool_size - 1):
            name, following = self._waiting.popitem(last=False)
            following.reserved_for = replica
            own[name] = self._reserved[name] = following
        return Assignment(task.ref, task.deaths, was_reserved, [one.ref for one in own.values()])

    def done(self, name: str) -> set[str]:
        """Returns the replicas that were running the task."""
        if (task := self._unfinished.pop(name, None)) is None:
            return set()
        self._leave_lines(task)
        for replica in task.runners:
            del self._running_on[replica][name]
        return task.runners

    def remove_replica(self, replica: str, *, blame: bool) -> None:
        """Frees a replica's tasks. With `blame`, its death counts against those it had started."""
        for task in reversed(list(self._reserved_for[replica].values())):
            self._leave_lines(task)
            self._waiting[task.ref.name] = task
            self._waiting.move_to_end(task.ref.name, last=False)
        del self._reserved_for[replica]
        for name, task in self._running_on.pop(replica, {}).items():
            task.runners.remove(replica)
            task.deaths += blame
            if not task.runners:
                self._orphaned[name] = task

    def give_up_shared(self, replica: str) -> None:
        """Takes from a replica those of its tasks that others have started too."""
        running = self._running_on[replica]
        for name in [
            name for name, task in running.items() if task.runners - self._stuck - {replica}
        ]:
            running.pop(name).runners.remove(replica)

    def mark(self, stuck: set[str], behind: set[str]) -> None:
        """Replaces the earlier marks, so a replica that recovers keeps what nobody has taken.

        A stuck replica's tasks go before all others. Those of one that is behind go after them.
        """
        self._stuck, self._behind = stuck, behind
        self._overdue, self._lagging = _Line(), _Line()
        for replica in sorted(stuck | behind):
            for name, task in self._running_on.get(replica, {}).items():
                working = task.runners - stuck
                if not working:
                    self._overdue[name] = task
                elif working <= behind and len(working) < MAX_COPIES:
                    self._lagging[name] = task

    def _leave_lines(self, task: _Task) -> None:
        name = task.ref.name
        for line in (self._waiting, self._reserved, self._orphaned, self._overdue, self._lagging):
            line.pop(name, None)
        if task.reserved_for:
            del self._reserved_for[task.reserved_for][name]
            task.reserved_for = None
