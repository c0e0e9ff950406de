"""Serves the task queue to replicas, watches them, and tells the driver how things stand.

It holds nothing that storage does not: losing it costs a run, never a record.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from batchgen.errors import Failure
from batchgen.scheduler import policy
from batchgen.scheduler.messages import Assignment, Reply, Report, StatusUpdate
from batchgen.scheduler.policy import Pace
from batchgen.scheduler.queue import TaskQueue
from batchgen.scheduler.starts import FailedStarts, StartRules
from batchgen.state.documents import Manifest, TaskRef
from batchgen.state.spending import Spending
from batchgen.state.tally import PartInfo

_MAX_DEATHS_WHILE_LOADING = 3
# An engine that times its own start gets this long to say what was wrong.
_START_SLACK_S = 3.0
# This is enough to search the largest batch for a few poison records, with no answer in between.
_MAX_DEATHS_WITHOUT_ANSWER = 20
_KEEPS_DYING = Failure("Replicas keep dying with nothing done. Their nodes may be short of memory.")


@dataclass(eq=False)
class _Replica:
    report: Report
    actor: Any  # what `restart` takes
    heard_at: float
    slot: str
    busy_at: float | None = None  # when it last held a task or had just loaded; None while loading
    is_restarting: bool = False
    is_to_blame: bool = True  # its death may be a record's doing
    is_draining: bool = False
    is_parked: bool = False  # it has used up its starts
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    """All of its methods run on one event loop. On Ray, that is an actor beside the driver."""

    def __init__(
        self,
        tasks: list[TaskRef],
        expects_tasks: bool,
        pool_size: int,
        stall_timeout_s: float,
        restart: Callable[[Any], None],
        clock: Callable[[], float] = time.monotonic,
        *,
        spent: Spending | None = None,
        rules: StartRules | None = None,
    ) -> None:
        self._pool_size, self._rules = pool_size, rules or StartRules()
        self._starts = FailedStarts(self._rules.expected or pool_size)
        self._spent, self._in_flight = spent or Spending(), Spending()
        self._queue = TaskQueue(pool_size)
        self._queue.add(tasks)
        self._expects_tasks, self._stall_s = expects_tasks, stall_timeout_s
        self._restart, self._clock = restart, clock
        self._windows: set[tuple[int, int, int, int]] = set()
        self._replicas: dict[str, _Replica] = {}
        self._ready: set[str] = set()  # those that have loaded their model, and are not silent
        self._asking: dict[str, tuple[int, asyncio.Future[Assignment | None]]] = {}
        self._latest: dict[str, str] = {}  # each slot's current replica
        self._deaths_while_loading: Counter[str] = Counter()
        self._deaths_without_answer = 0
        self._engine_starts = 0
        self._update = StatusUpdate()
        self._driver_heard_at = clock()
        self._is_stopping = False
        # This is set when a step or all the work has ended, or something has failed.
        self._needs_driver = asyncio.Event()
        self._someone_left = asyncio.Event()

    # Readers and merges call these.

    async def add_manifest(self, manifest: Manifest, reads_only: bool = False) -> bool:
        """Returns whether the step should go on."""
        window = manifest.snapshot, manifest.stage, manifest.group, manifest.window
        if window not in self._windows:  # Ray runs a step again if its process dies
            self._windows.add(window)
            self._update.manifests.append(manifest)
            self._queue.add([] if reads_only else manifest.tasks)
            self._hand_out()
            if manifest.next is None:  # other steps may be waiting for this one
                self._needs_driver.set()
        return not self._is_stopping

    async def fail(self, failure: Failure) -> None:
        self._end_with(failure)

    # Replicas call these.

    async def join(self, slot: str, actor: Any, report: Report) -> float:
        """Returns how long the replica is to wait before it starts its engine.

        `slot` names a place in the pool. A second replica there shows that the first died.
        """
        name = report.status.id
        earlier, self._latest[slot] = self._latest.get(slot, ""), name
        self._replicas[name] = replica = _Replica(report, actor, self._clock(), slot)
        self._spent += report.spent
        if self._is_stopping:
            replica.dismissed.set()
        if dead := self._replicas.get(earlier):
            self._remove(earlier, blame=dead.is_to_blame and not dead.is_draining)
            self._count_death(dead)
        pause_s = self._starts.pause_s(slot, report.nodes[0])
        replica.is_parked = pause_s == math.inf
        return pause_s

    async def number_start(self) -> tuple[int, int]:
        """Returns numbers that no other start of an engine has in this run."""
        self._engine_starts += 1
        return self._rules.pass_number, self._engine_starts

    async def report(self, report: Report) -> Reply:
        self._hear(report)
        return Reply(
            [name for name in report.unpublished if not self._queue.runs(report.status.id, name)],
            max(1, len(self._ready)),
            policy.report_interval(len(self._replicas)),
            self._clock() - self._driver_heard_at,
            self._spent,
        )

    async def take(self, name: str, ahead: int) -> Assignment | None:
        """Waits for a task, and reserves up to `ahead` more. Returns None once it is dismissed."""
        replica = self._replicas.get(name)
        if replica is None or replica.dismissed.is_set():
            return None
        replica.busy_at = self._clock()
        self._ready.add(name)
        if assignment := self._queue.take(name, ahead):
            return assignment
        self._asking[name] = ahead, asyncio.get_running_loop().create_future()
        return await asyncio.shield(self._asking[name][1])

    async def done(self, name: str, part: PartInfo, report: Report) -> None:
        self._hear(report)
        self._update.parts[name] = part
        for other in self._queue.done(name) - {report.status.id}:
            replica = self._replicas[other]
            if policy.is_proven_stuck(replica.report, self._stall_s):
                self._order_restart(replica, blame=False)
        self._note_end()

    async def until_dismissed(self, name: str) -> None:
        if replica := self._replicas.get(name):
            await replica.dismissed.wait()

    async def leave(self, report: Report, failure: Failure | None = None) -> bool:
        """The replica has saved what it finished. A `failure` says why its engine did not start.

        Returns whether it must wait to be restarted, since its place in the pool is still wanted.
        """
        self._hear(report)
        if (replica := self._replicas.get(name := report.status.id)) is None:
            return False
        if failure:
            self._fail_start(replica, failure, is_final=self._is_overdue(replica))
            self._judge_starts()
        is_over = self._is_stopping or self._update.failure
        if is_over or not (failure or replica.is_draining):
            self._remove(name, blame=False)
            return False
        self._restart_afresh(name)
        return True

    # The driver calls these.

    async def close_input(self) -> None:
        """Says that no more tasks will come."""
        self._expects_tasks = False
        self._note_end()

    async def drain(self, nodes: set[str]) -> None:
        """Has the replicas on nodes that will go save their work, and hand back the rest."""
        for name, replica in self._replicas.items():
            if nodes.intersection(replica.report.nodes) and not replica.dismissed.is_set():
                replica.is_draining = True
                self._dismiss(name)

    async def next_update(self, wait_s: float | None = None) -> StatusUpdate:
        """Waits a moment, unless the driver is needed. Each update reviews the replicas."""
        if wait_s is None:
            wait_s = policy.report_interval(len(self._replicas)) / 2
        with suppress(TimeoutError):
            await asyncio.wait_for(self._needs_driver.wait(), wait_s)
        self._needs_driver.clear()
        self._driver_heard_at = self._clock()
        heard = self._review()
        update, self._update = self._update, StatusUpdate(restarts=self._update.restarts)
        update.is_finished = self._is_finished()
        update.spent, update.in_flight = self._spent, self._in_flight
        update.replicas = [report.status for report in heard]
        update.unpublished = {n: t for report in heard for n, t in report.unpublished.items()}
        return update

    async def stop(self, wait_s: float) -> Spending:
        """Dismisses every replica, and waits until those that hold a task have saved it.

        Returns what the job has spent, with the requests that were left in flight.
        """
        self._is_stopping = True
        for name in self._replicas:
            self._dismiss(name)
        busy = [name for name in self._replicas if self._queue.is_busy(name)]
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                for name in busy:
                    while name in self._replicas:
                        self._someone_left.clear()
                        await self._someone_left.wait()
        return self._spent + self._in_flight

    def _hear(self, report: Report) -> None:
        self._update.printed += report.printed
        if replica := self._replicas.get(report.status.id):
            if replica.report.status.records < report.status.records:
                self._deaths_without_answer = 0
            if report.status.first_request_at and not replica.is_restarting:
                self._starts.started(replica.slot)
            if self._silent_s(replica) > 0:
                self._queue.give_up_shared(report.status.id)
            self._spent += report.spent - replica.report.spent
            self._in_flight += report.in_flight - replica.report.in_flight
            replica.report, replica.heard_at = report, self._clock()

    def _silent_s(self, replica: _Replica) -> float:
        """Returns for how long the replica has counted as silent. It is negative if it does not."""
        allowed_s = policy.report_interval(len(self._replicas)) + policy.SILENCE_S
        return self._clock() - replica.heard_at - allowed_s

    def _review(self) -> list[Report]:
        """Acts on how each replica stands, and returns the reports of those that are not silent."""
        now = self._clock()
        heard: dict[str, Report] = {}
        stuck: set[str] = set()
        for name, replica in self._replicas.items():
            silent_s = self._silent_s(replica)
            if self._is_overdue(replica, _START_SLACK_S) and not replica.is_restarting:
                message = f"The engine was not ready after {self._rules.timeout_s:g} s"
                failure = Failure(f"{message} (engine.start_timeout_s). See the log.")
                self._fail_start(replica, failure, is_final=True)
                self._restart_afresh(name)
            # Until all have found room, the next replica would be given the same bad GPU.
            if replica.is_parked and len(self._latest) >= self._pool_size:
                self._dismiss(name)
            if silent_s > self._stall_s and replica.busy_at is not None:
                self._order_restart(replica, blame=True)
            if silent_s > 0 or replica.is_restarting:
                stuck.add(name)
            else:
                heard[name] = replica.report
            if self._queue.is_busy(name):
                replica.busy_at = now
        self._ready = {name for name in heard if self._replicas[name].busy_at is not None}
        usual = policy.usual_of(heard.values())
        paces = {name: policy.pace_of(one, usual, self._stall_s) for name, one in heard.items()}
        stuck |= {name for name, pace in paces.items() if pace is Pace.STUCK}
        self._queue.mark(stuck, {name for name, pace in paces.items() if pace is Pace.BEHIND})
        self._hand_out()
        self._judge_starts()
        if not self._expects_tasks and not self._queue.has_spare_task():
            self._release_idle(paces)
        return list(heard.values())

    def _hand_out(self) -> None:
        """Serves the replicas that are waiting for a task, longest first."""
        served = []
        for name, (ahead, waiting) in self._asking.items():
            if not self._queue.has_spare_task():
                break
            if assignment := self._queue.take(name, ahead):
                waiting.set_result(assignment)
                served.append(name)
        for name in served:
            del self._asking[name]

    def _release_idle(self, paces: dict[str, Pace]) -> None:
        """Frees the GPUs that the job's last tasks do not need. The quick ones stay longest."""
        now = self._clock()
        idle = [
            name
            for name in sorted(paces, key=lambda name: paces[name] is not Pace.KEEPING_UP)
            if name in self._asking
            and now - (self._replicas[name].busy_at or now) > policy.SILENCE_S
        ]
        busy = sum(map(self._queue.is_busy, self._replicas))
        for name in idle[policy.spares_wanted(busy) :]:
            self._dismiss(name)

    def _count_death(self, dead: _Replica) -> None:
        if dead.is_draining or (dead.is_restarting and dead.slot in self._starts):
            return
        self._update.restarts += 1
        self._deaths_without_answer += 1
        if dead.busy_at is None:
            self._deaths_while_loading[dead.slot] += 1
        else:
            self._deaths_while_loading[dead.slot] = 0
        if self._deaths_while_loading[dead.slot] > _MAX_DEATHS_WHILE_LOADING:
            self._fail_start(dead, _KEEPS_DYING, is_final=True)
        elif self._deaths_without_answer > _MAX_DEATHS_WITHOUT_ANSWER * len(self._latest):
            self._end_with(_KEEPS_DYING)

    def _is_overdue(self, replica: _Replica, slack_s: float = 0) -> bool:
        """A start may block its replica's process, so the time since its last report counts too."""
        if (starting_s := replica.report.starting_s) is None:
            return False
        return starting_s + self._clock() - replica.heard_at > self._rules.timeout_s + slack_s

    def _fail_start(self, replica: _Replica, failure: Failure, *, is_final: bool) -> None:
        report = replica.report
        self._starts.add(replica.slot, report.nodes[0], failure, self._clock(), is_final=is_final)
        self._update.failed_starts.append((report.status.node, failure))

    def _judge_starts(self) -> None:
        """Ends the job if no replica can start."""
        verdict = self._starts.verdict(len(self._latest), self._clock())
        if (
            verdict
            and not self._is_finished()
            and all(replica.slot in self._starts for replica in self._replicas.values())
        ):
            self._update.no_replica_starts = self._update.failure in (None, verdict)
            self._end_with(verdict)

    def _end_with(self, failure: Failure) -> None:
        self._update.failure = self._update.failure or failure
        self._needs_driver.set()

    def _restart_afresh(self, name: str) -> None:
        """Frees a replica's tasks now. A new process also ends whatever its engine left behind."""
        self._dismiss(name)
        self._queue.remove_replica(name, blame=False)
        self._hand_out()
        self._order_restart(self._replicas[name], blame=False)

    def _order_restart(self, replica: _Replica, *, blame: bool) -> None:
        if not replica.is_restarting:
            replica.is_restarting, replica.is_to_blame = True, blame
            self._restart(replica.actor)

    def _dismiss(self, name: str) -> None:
        self._replicas[name].dismissed.set()
        if asking := self._asking.pop(name, None):
            asking[1].set_result(None)

    def _remove(self, name: str, *, blame: bool) -> None:
        self._dismiss(name)
        del self._replicas[name]
        self._ready.discard(name)
        self._queue.remove_replica(name, blame=blame)
        self._hand_out()
        self._someone_left.set()

    def _is_finished(self) -> bool:
        return not self._expects_tasks and not self._queue

    def _note_end(self) -> None:
        if self._is_finished():
            self._needs_driver.set()
