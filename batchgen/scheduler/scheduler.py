"""Serves the task queue to replicas, watches them, and keeps the driver up to date.

It holds nothing that storage does not: losing it costs a run, never a record.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
# An engine that times its own start gets this much longer, so that it can say what was wrong.
_START_SLACK_S = 3.0
# This is enough to search the largest batch for a few poison records, with no answer in between.
_MAX_DEATHS_WITHOUT_ANSWER = 20
_KEEPS_DYING = Failure("Replicas keep dying with nothing done. Their nodes may be short of memory.")


@dataclass(eq=False)
class _Replica:
    report: Report  # its latest
    actor: Any  # what `restart` takes
    heard_at: float
    slot: str
    busy_at: float | None = None  # when it last held or asked for a task; None while it loads
    is_restarting: bool = False
    is_to_blame: bool = True  # its death counts against its tasks, which may hold a poison record
    is_draining: bool = False  # its node is about to go
    is_out_of_starts: bool = False  # on its node, so it never starts an engine
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def has_loaded(self) -> bool:
        return self.busy_at is not None


class _Waiter(NamedTuple):
    """Holds a replica's call of `take` that no task could be found for yet."""

    ahead: int
    assignment: asyncio.Future[Assignment | None]


class Scheduler:
    """Schedules one run. All of its methods run on one event loop, which is its dispatcher's."""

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
        self._stall_timeout_s = stall_timeout_s
        self._restart = restart
        self._clock = clock
        self._rules = rules or StartRules()

        self._queue = TaskQueue(pool_size)
        self._queue.add(tasks)
        self._expects_tasks = expects_tasks
        self._seen_windows: set[tuple[int, int, int, int]] = set()

        self._replicas: dict[str, _Replica] = {}  # by name
        self._name_in_slot: dict[str, str] = {}  # each slot's latest replica
        self._ready: set[str] = set()  # those that have loaded their model, and are not silent
        self._waiters: dict[str, _Waiter] = {}  # by the replica's name, oldest first
        self._someone_left = asyncio.Event()
        self._is_stopping = False

        self._failed_starts = FailedStarts(self._rules.expected or pool_size)
        self._deaths_while_loading: Counter[str] = Counter()  # in a row, by slot
        self._deaths_without_answer = 0
        self._engine_starts = 0

        self._spent = spent or Spending()
        self._in_flight = Spending()
        self._update = StatusUpdate()  # collects what the driver has yet to hear
        self._driver_heard_at = clock()
        # This is set when a reader or all the work has ended, or something has failed.
        self._needs_driver = asyncio.Event()

    # Readers and merges call these.

    async def add_manifest(self, manifest: Manifest, reads_only: bool = False) -> bool:
        """Queues its tasks, unless the run `reads_only`. Returns whether the caller may go on."""
        window = (manifest.snapshot, manifest.stage, manifest.group, manifest.window)
        if window not in self._seen_windows:  # Ray runs a reader again if its process dies
            self._seen_windows.add(window)
            self._update.manifests.append(manifest)
            if not reads_only:
                self._queue.add(manifest.tasks)
            self._hand_out()
            if manifest.next is None:  # the reader has ended, and others may be waiting for that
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
        earlier_name = self._name_in_slot.get(slot, "")
        self._name_in_slot[slot] = name
        replica = _Replica(report, actor, heard_at=self._clock(), slot=slot)
        self._replicas[name] = replica
        self._spent += report.spent
        if self._is_stopping:
            replica.dismissed.set()
        if dead := self._replicas.get(earlier_name):
            self._remove(earlier_name, blame=dead.is_to_blame and not dead.is_draining)
            self._count_death(dead)
        pause_s = self._failed_starts.pause_s(slot, node=report.nodes[0])
        replica.is_out_of_starts = pause_s == math.inf
        return pause_s

    async def next_start_id(self) -> tuple[int, int]:
        """Returns a pair of numbers that no other start of an engine has in this run."""
        self._engine_starts += 1
        return self._rules.pass_number, self._engine_starts

    async def report(self, report: Report) -> Reply:
        self._take_report(report)
        name = report.status.id
        return Reply(
            dropped=[task for task in report.unpublished if not self._queue.runs(name, task)],
            ready_replicas=max(1, len(self._ready)),
            next_report_s=policy.report_interval(len(self._replicas)),
            driver_silent_s=self._clock() - self._driver_heard_at,
            spent=self._spent,
        )

    async def take(self, name: str, ahead: int) -> Assignment | None:
        """Waits for a task, and reserves up to `ahead` more. A dismissed replica gets None."""
        replica = self._replicas.get(name)
        if replica is None or replica.dismissed.is_set():
            return None
        replica.busy_at = self._clock()
        self._ready.add(name)
        if assignment := self._queue.take(name, ahead):
            return assignment
        waiter = _Waiter(ahead, asyncio.get_running_loop().create_future())
        self._waiters[name] = waiter
        return await asyncio.shield(waiter.assignment)

    async def done(self, task_name: str, part: PartInfo, report: Report) -> None:
        self._take_report(report)
        self._update.parts[task_name] = part
        other_runners = self._queue.done(task_name) - {report.status.id}
        for name in other_runners:
            replica = self._replicas[name]
            if policy.is_proven_stuck(replica.report, self._stall_timeout_s):
                self._order_restart(replica, blame=False)
        self._wake_driver_if_finished()

    async def until_dismissed(self, name: str) -> None:
        if replica := self._replicas.get(name):
            await replica.dismissed.wait()

    async def leave(self, report: Report, failure: Failure | None = None) -> bool:
        """The replica has saved what it finished. A `failure` says why its engine did not start.

        Returns whether it must wait to be restarted, since its slot is still wanted.
        """
        self._take_report(report)
        name = report.status.id
        replica = self._replicas.get(name)
        if replica is None:
            return False
        if failure:
            self._fail_start(replica, failure, is_final=self._has_start_timed_out(replica))
            self._end_if_none_can_start()
        is_run_over = self._is_stopping or self._update.failure is not None
        needs_successor = failure is not None or replica.is_draining
        if needs_successor and not is_run_over:
            self._free_and_restart(name)
            return True
        self._remove(name, blame=False)
        return False

    # The driver calls these.

    async def close_input(self) -> None:
        """Says that no more tasks will come."""
        self._expects_tasks = False
        self._wake_driver_if_finished()

    async def grow(self, pool_size: int) -> None:
        self._failed_starts.expect_more(pool_size - self._queue.pool_size)
        self._queue.pool_size = pool_size

    async def drain(self, nodes: set[str]) -> None:
        """Has the replicas on these nodes, which are about to go, save their work and leave."""
        for name, replica in self._replicas.items():
            if nodes.intersection(replica.report.nodes) and not replica.dismissed.is_set():
                replica.is_draining = True
                self._dismiss(name)

    async def next_update(self, wait_s: float | None = None) -> StatusUpdate:
        """Waits a moment, unless the driver is needed now. Each update reviews the replicas."""
        if wait_s is None:
            wait_s = policy.report_interval(len(self._replicas)) / 2
        with suppress(TimeoutError):
            await asyncio.wait_for(self._needs_driver.wait(), wait_s)
        self._needs_driver.clear()
        self._driver_heard_at = self._clock()
        live_reports = self._review()

        update = self._update
        self._update = StatusUpdate(restarts=update.restarts)
        update.is_finished = self._is_finished()
        update.open_tasks = len(self._queue)
        update.spent = self._spent
        update.in_flight = self._in_flight
        for report in live_reports:
            update.replicas.append(report.status)
            update.unpublished.update(report.unpublished)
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
                    await self._until_left(name)
        return self._spent + self._in_flight

    async def _until_left(self, name: str) -> None:
        while name in self._replicas:
            self._someone_left.clear()
            await self._someone_left.wait()

    def _take_report(self, report: Report) -> None:
        self._update.printed += report.printed
        self._update.warnings.update(report.warnings)
        replica = self._replicas.get(report.status.id)
        if replica is None:
            return
        previous = replica.report
        if report.status.records > previous.status.records:
            self._deaths_without_answer = 0
        if report.status.first_request_at and not replica.is_restarting:
            self._failed_starts.started(replica.slot)
        if self._silent_s(replica) > 0:  # it was taken for dead, so others may have its tasks
            self._queue.give_up_shared(report.status.id)
        self._spent += report.spent - previous.spent
        self._in_flight += report.in_flight - previous.in_flight
        replica.report = report
        replica.heard_at = self._clock()

    def _silent_s(self, replica: _Replica) -> float:
        """Returns how long the replica has counted as silent, or a negative number if it is not."""
        allowed_s = policy.report_interval(len(self._replicas)) + policy.SILENCE_S
        return self._clock() - replica.heard_at - allowed_s

    def _review(self) -> list[Report]:
        """Acts on each replica's state. Returns the reports of those not silent or restarting."""
        now = self._clock()
        live: dict[str, Report] = {}
        stuck: set[str] = set()
        for name, replica in self._replicas.items():
            silent_s = self._silent_s(replica)
            self._supervise(name, replica, silent_s)
            if silent_s > 0 or replica.is_restarting:
                stuck.add(name)
            else:
                live[name] = replica.report
            if self._queue.is_busy(name):
                replica.busy_at = now
        self._ready = {name for name in live if self._replicas[name].has_loaded}

        baseline = policy.baseline_of(live.values())
        paces = {
            name: policy.pace_of(report, baseline, self._stall_timeout_s)
            for name, report in live.items()
        }
        stuck |= {name for name, pace in paces.items() if pace is Pace.STUCK}
        behind = {name for name, pace in paces.items() if pace is Pace.BEHIND}
        self._queue.mark(stuck, behind)

        self._hand_out()
        self._end_if_none_can_start()
        if not self._expects_tasks and not self._queue.has_spare_task():
            self._release_idle(paces)
        return list(live.values())

    def _supervise(self, name: str, replica: _Replica, silent_s: float) -> None:
        """Restarts or dismisses a replica that does not start, or has been silent for too long."""
        if self._has_start_timed_out(replica, _START_SLACK_S) and not replica.is_restarting:
            failure = Failure(
                f"The engine was not ready after {self._rules.timeout_s:g} s "
                "(engine.start_timeout_s). See the log."
            )
            self._fail_start(replica, failure, is_final=True)
            self._free_and_restart(name)
        # It holds on to its bad GPU until every slot has a replica, so that no other is given it.
        if replica.is_out_of_starts and len(self._name_in_slot) >= self._queue.pool_size:
            self._dismiss(name)
        if silent_s > self._stall_timeout_s and replica.has_loaded:
            self._order_restart(replica, blame=True)

    def _hand_out(self) -> None:
        """Gives tasks to the replicas that are waiting for one, the longest waiting first."""
        served = []
        for name, waiter in self._waiters.items():
            if not self._queue.has_spare_task():
                break
            if assignment := self._queue.take(name, waiter.ahead):
                waiter.assignment.set_result(assignment)
                served.append(name)
        for name in served:
            del self._waiters[name]

    def _release_idle(self, paces: dict[str, Pace]) -> None:
        """Frees the GPUs that the job's last tasks do not need. Quick replicas stay as spares."""
        now = self._clock()
        idle = [name for name in paces if self._has_long_been_idle(name, now)]
        quick = [name for name in idle if paces[name] is Pace.KEEPING_UP]
        slow = [name for name in idle if paces[name] is not Pace.KEEPING_UP]
        busy = [name for name in self._replicas if self._queue.is_busy(name)]
        spares = policy.spares_wanted(len(busy))
        for name in (quick + slow)[spares:]:
            self._dismiss(name)

    def _has_long_been_idle(self, name: str, now: float) -> bool:
        busy_at = self._replicas[name].busy_at
        if name not in self._waiters or busy_at is None:
            return False
        return now - busy_at > policy.SILENCE_S

    def _count_death(self, dead: _Replica) -> None:
        was_failed_start = dead.is_restarting and self._failed_starts.is_failing(dead.slot)
        if dead.is_draining or was_failed_start:
            return
        self._update.restarts += 1
        self._deaths_without_answer += 1
        if dead.has_loaded:
            self._deaths_while_loading[dead.slot] = 0
        else:
            self._deaths_while_loading[dead.slot] += 1
        if self._deaths_while_loading[dead.slot] > _MAX_DEATHS_WHILE_LOADING:
            self._fail_start(dead, _KEEPS_DYING, is_final=True)
        elif self._deaths_without_answer > _MAX_DEATHS_WITHOUT_ANSWER * len(self._name_in_slot):
            self._end_with(_KEEPS_DYING)

    def _has_start_timed_out(self, replica: _Replica, slack_s: float = 0) -> bool:
        """A start may block its replica's process, so the time since its last report counts too."""
        reported_s = replica.report.starting_s
        if reported_s is None:
            return False
        starting_s = reported_s + self._clock() - replica.heard_at
        return starting_s > self._rules.timeout_s + slack_s

    def _fail_start(self, replica: _Replica, failure: Failure, *, is_final: bool) -> None:
        node_id = replica.report.nodes[0]
        self._failed_starts.add(replica.slot, node_id, failure, self._clock(), is_final=is_final)
        self._update.failed_starts.append((replica.report.status.node, failure))

    def _end_if_none_can_start(self) -> None:
        failure = self._failed_starts.verdict(len(self._name_in_slot), self._clock())
        if failure is None or self._is_finished():
            return
        slots = (replica.slot for replica in self._replicas.values())
        if all(self._failed_starts.is_failing(slot) for slot in slots):
            self._end_with(failure)
            self._update.no_replica_starts = self._update.failure == failure

    def _end_with(self, failure: Failure) -> None:
        """The driver is told only the first failure."""
        if self._update.failure is None:
            self._update.failure = failure
        self._needs_driver.set()

    def _free_and_restart(self, name: str) -> None:
        """Frees a replica's tasks now. A new process also ends whatever its engine left behind."""
        self._dismiss(name)
        self._queue.remove_replica(name, blame=False)
        self._hand_out()
        self._order_restart(self._replicas[name], blame=False)

    def _order_restart(self, replica: _Replica, *, blame: bool) -> None:
        if not replica.is_restarting:
            replica.is_restarting = True
            replica.is_to_blame = blame
            self._restart(replica.actor)

    def _dismiss(self, name: str) -> None:
        """Tells a replica to save its work and leave."""
        self._replicas[name].dismissed.set()
        if waiter := self._waiters.pop(name, None):
            waiter.assignment.set_result(None)

    def _remove(self, name: str, *, blame: bool) -> None:
        self._dismiss(name)
        del self._replicas[name]
        self._ready.discard(name)
        self._queue.remove_replica(name, blame=blame)
        self._hand_out()
        self._someone_left.set()

    def _is_finished(self) -> bool:
        return not self._expects_tasks and not self._queue

    def _wake_driver_if_finished(self) -> None:
        if self._is_finished():
            self._needs_driver.set()
