"""Keeps one engine full. It admits requests in order, across tasks, behind one limit."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from batchgen.engines.base import DEFAULT_CONCURRENCY, Engine, EngineDied
from batchgen.records import ErrorCode, Request, Result
from batchgen.replica.attempt import Attempts, SendLater
from batchgen.replica.fetcher import Fetcher
from batchgen.replica.isolation import (
    ENGINE_DEATH_BLAME,
    REPLICA_DEATH_BLAME,
    SUSPICIOUS_DEATHS,
    Isolation,
)
from batchgen.replica.limits import Limit
from batchgen.replica.rates import Rates
from batchgen.replica.shares import Wish
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.replica.turns import Turns
from batchgen.scheduler.messages import Rate
from batchgen.spec.job import Job
from batchgen.state.journal import Notes

# No new request is admitted while this many times the capacity are backing off.
_MOST_BACKING_OFF = 8
_SAMPLES = 3
_MOST_IN_A_ROW = 16

# A request that may kill the replica is named in the journal before it is sent, perhaps alone.
Care = Literal["noted", "alone"]
_BACKLOG_S = 3.0


class Sender:
    """Outlives its engines.

    A request is always ready, waiting for its files, in flight, backing off or in a batch.
    """

    def __init__(
        self,
        job: Job,
        turns: Turns,
        finish: Callable[[PendingRequest, Result], None],
        save: Callable[[], Awaitable[None]],
    ) -> None:
        self._job, self._turns, self._finish, self._save = job, turns, finish, save
        self._tenant = job.tenant
        self._ready: deque[PendingRequest] = deque()
        self._in_flight: dict[PendingRequest, asyncio.Task[None]] = {}
        self._waiting: dict[PendingRequest, asyncio.TimerHandle] = {}
        self._fetcher = Fetcher(job, self._fetched, self.fail)
        self._isolation: Isolation[PendingRequest] = Isolation()
        self._trial: list[PendingRequest] | None = None
        self._gathering: list[PendingRequest] = []  # the batch that `noted` calls join
        self._noted: set[OpenTask] = set()
        self._not_to_overtake: PendingRequest | None = None  # the latest launched, until it starts
        self._limit = Limit()
        self._paused = self._is_pump_due = self._has_freed_places = False
        self._serving: tuple[Engine, Attempts] | None = None
        self._trouble: asyncio.Future[None] | None = None
        self._added = asyncio.Event()
        self._capacity = DEFAULT_CONCURRENCY
        self._task_size = self._room = self._share = 0
        self.rates = Rates()
        self._moved_at = time.monotonic()
        self.wants_task = asyncio.Event()  # set while another task would be welcome
        self.wants_task.set()

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def most_in_flight(self) -> int:
        return self._limit.within(self._capacity)

    @property
    def has_room(self) -> bool:
        """Tells whether the engine would be sent more requests, if there were any."""
        return not self._has_unsent and len(self._in_flight) < self.most_in_flight

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or self._has_unsent

    @property
    def wish(self) -> Wish:
        tenant, places = self._tenant, len(self._in_flight) + len(self._ready)
        places += sum(map(len, self._isolation.batches))
        return Wish(tenant.team, tenant.deadline, places) if tenant else Wish(id(self), 0, places)

    @property
    def _has_unsent(self) -> bool:
        return bool(
            self._ready or self._waiting or self._isolation.batches or self._fetcher.is_busy
        )

    def speed(self) -> tuple[float, dict[Rate, float]]:
        """Returns its mean latency, and its rates of work."""
        return self.rates.latency_s(self._in_flight), self.rates.measure(self._in_flight)

    @property
    def stalled_s(self) -> float:
        """Returns how long it has held requests, with no answer and no token."""
        return time.monotonic() - self._moved_at if self.has_work else 0

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()

    def drop(self, task: OpenTask) -> None:
        """Gives up the requests of a task that another replica has finished."""
        self._noted.discard(task)
        self.withdraw(set(task.requests))

    def withdraw(self, unwanted: set[PendingRequest]) -> None:
        if not unwanted:
            return
        for pending in unwanted:
            if handle := self._in_flight.pop(pending, None) or self._waiting.pop(pending, None):
                handle.cancel()
            self._fetcher.forget(pending)
        self._ready = deque(pending for pending in self._ready if pending not in unwanted)
        batches = (
            [one for one in batch if one not in unwanted] for batch in self._isolation.batches
        )
        self._isolation.batches = deque(filter(None, batches))
        if not self._isolation.batches and self._trial is None:
            self._turns.end_turn(self)
        self._paused = False
        self.wake()

    def add_call(self, pending: PendingRequest, care: Care | None) -> None:
        """Takes one request of a program."""
        if not self.stalled_s:
            self.note_progress()
        batches = self._isolation.batches
        if care is None:
            self._ready.append(pending)
        elif care == "noted" and batches and batches[-1] is self._gathering:
            self._gathering.append(pending)
        else:
            batches.append([pending])
            self._gathering = batches[-1] if care == "noted" else []
        self._added.set()
        self.wake()

    def add(self, task: OpenTask, deaths: int) -> None:
        if not self.stalled_s:
            self.note_progress()
        marked = set(task.notes.suspects)
        suspects = (
            [pending for pending in task.requests if pending.positions[0] in marked]
            if marked
            else []
        )
        others = [pending for pending in task.requests if pending.positions[0] not in marked]
        if deaths >= SUSPICIOUS_DEATHS:
            # Its death would go unseen, so each batch is named in the journal before it is sent.
            self._quarantine_if_proven(suspects, REPLICA_DEATH_BLAME, "The replica's process died.")
            # Batches leave the engine underused, so only a task's next few are run that way.
            size = self._capacity
            careful = size * 2**deaths
            others, rest = others[:careful], others[careful:]
            self._ready.extend(rest)
            self._isolation.batches.extend(
                others[n : n + size] for n in range(0, len(others), size)
            )
        else:
            self._isolation.batches.extend([suspects] if suspects else [])
            self._ready.extend(others)
        self._task_size = len(task.requests)
        self._added.set()
        self._pump()

    async def first_requests(self) -> list[Request]:
        """Returns a few requests of one kind to warm up with, once there is any work."""
        while True:
            queued = [
                *self._ready,
                *(pending for batch in self._isolation.batches for pending in batch),
            ]
            if queued:
                usual = self._job.request.kind
                kind = usual if any(pending.kind == usual for pending in queued) else queued[0].kind
                few = itertools.islice((one for one in queued if one.kind == kind), _SAMPLES)
                return [Request(kind, msgspec.json.decode(pending.body)) for pending in few]
            self._added.clear()
            await self._added.wait()

    async def serve(self, engine: Engine, attempts: Attempts) -> None:
        """Runs until cancelled, or raises EngineDied with the suspects set aside."""
        self._serving = engine, attempts
        self._trouble = asyncio.get_running_loop().create_future()
        self._pump()
        try:
            await self._trouble
        except EngineDied as death:
            await self._halt()
            self._after_death(str(death))
            raise
        finally:
            await self._halt()

    def fail(self, error: BaseException) -> None:
        self._serving = None
        if self._trouble and not self._trouble.done():
            self._trouble.set_exception(error)

    def tick(self) -> None:
        """The engine's capacity may have grown with no request ending."""
        self._limit.relax()
        is_held_up = self._fetcher.is_busy or not (self._share and self._turns.may_send(self))
        if is_held_up and not self._in_flight:  # neither a slow host nor another job is a stall
            self.note_progress()
        self._pump()

    def _pump(self) -> None:
        if self._serving and not self._paused:
            self._share = self._serving[0].capacity()
            self._capacity = max(1, self._share)
            if self._trial is not None or self._isolation.batches:
                self._pump_trials()
            elif self._turns.may_send(self):
                self._pump_ready()
        crowded = len(self._waiting) > self._capacity * _MOST_BACKING_OFF
        enough = max(self.most_in_flight // 2, self._task_size // 4, 1)
        if len(self._ready) >= enough or crowded or self._isolation.batches or self._has_backlog():
            self.wants_task.clear()
        else:
            self.wants_task.set()

    def _has_backlog(self) -> bool:
        """Tells whether the engine's queue will last. Long answers there are lost to others."""
        if not self._serving:  # its engine is warming up
            return len(self._ready) > self._capacity // 8
        if (queued := self._serving[0].queued()) is None:
            return False
        lasting = max(self._capacity // 8, _BACKLOG_S * self.rates.answers_per_s())
        return len(self._ready) + queued > lasting

    def _pump_ready(self) -> None:
        self._room = self.most_in_flight if self._share or len(self._turns.sharers) < 2 else 0
        room = self._room - len(self._in_flight)
        while self._ready:
            if self._fetcher.lacks_files(self._ready[0]):
                if not self._fetcher.has_room:
                    return
                self._fetcher.start(self._ready.popleft())
            elif room > 0:
                self._launch(self._ready.popleft())
                room -= 1
            else:
                return

    def _pump_trials(self) -> None:
        if self._in_flight:
            return
        limit = self.most_in_flight
        if self._isolation.batches:
            # A batch goes whole, so its requests stay in it while their files are fetched.
            if lacking := list(
                filter(self._fetcher.lacks_files, self._isolation.batches[0][:limit])
            ):
                for pending in lacking:
                    if self._fetcher.has_room:
                        self._fetcher.start(pending)
                self._turns.end_turn(self)
                return
            if not self._turns.take_turn(self):
                return
            batch = self._isolation.batches.popleft()
            self._isolation.batches.extendleft([batch[limit:]] if batch[limit:] else [])
            self._trial = batch[:limit]
            self._note(self._trial)
            noted = asyncio.ensure_future(self._save())
            for pending in self._trial:
                self._launch(pending, noted)
        else:
            self._trial = None
            self._turns.end_turn(self)
            self._note([])
            if lower := self._isolation.conclude(limit):
                self._limit.cap(lower)
            self._pump()

    def _fetched(self, pending: PendingRequest, failure: Result | SendLater | None) -> None:
        batch = self._batch_of(pending)
        if failure is None:
            self._ready.extendleft([] if batch else [pending])
        else:
            if batch:
                batch.remove(pending)
            if isinstance(failure, SendLater):
                self._postpone(pending, failure)
            else:
                self._finish(pending, failure)
        self._pump()

    def _batch_of(self, pending: PendingRequest) -> list[PendingRequest] | None:
        return next((batch for batch in self._isolation.batches if pending in batch), None)

    def _launch(self, pending: PendingRequest, after: "asyncio.Future[None] | None" = None) -> None:
        assert self._serving
        pending.sent_at, self._not_to_overtake = time.monotonic(), pending
        self._in_flight[pending] = asyncio.create_task(self._send(self._serving[1], pending, after))

    async def _send(
        self, attempts: Attempts, pending: PendingRequest, after: "asyncio.Future[None] | None"
    ) -> None:
        """Goes on to the next few ready requests, which is cheaper than a task for each."""
        own = asyncio.current_task()
        if self._not_to_overtake is pending:
            self._not_to_overtake = None
        try:
            if after:
                await asyncio.shield(after)
            for more in reversed(range(_MOST_IN_A_ROW)):
                outcome = await attempts.make(pending, self._fetcher.body_of(pending))
                if self._in_flight.get(pending) is not own:
                    return  # its engine ignored the cancellation
                sending = self._in_flight.pop(pending)
                self._conclude(pending, outcome)
                if not (more and self._may_send_next()):
                    return
                pending = self._ready.popleft()
                pending.sent_at, self._in_flight[pending] = time.monotonic(), sending
        except Exception as error:
            self.fail(error)

    def _conclude(self, pending: PendingRequest, outcome: Result | SendLater) -> None:
        self._fetcher.forget(pending)
        if isinstance(outcome, SendLater):
            self._postpone(pending, outcome)
        else:
            self._moved_at = time.monotonic()
            self.rates.answered(pending.sent_at, self._moved_at, outcome)
            self._limit.answered()
            self._finish(pending, outcome)
        self._has_freed_places = True
        self.wake()

    def wake(self) -> None:
        if not self._is_pump_due:  # once for all that happens in this turn of the loop
            self._is_pump_due = True
            asyncio.get_running_loop().call_soon(self._pump_when_due)

    def _may_send_next(self) -> bool:
        """Says no whenever `_pump` has anything to decide."""
        return bool(
            self._ready
            and self._serving
            and self._trial is None
            and self._not_to_overtake is None
            and not (self._waiting or self._isolation.batches or self._turns.sharers[1:])
            and len(self._in_flight) < self._room
            and self._turns.may_send(self)
            and not self._fetcher.lacks_files(self._ready[0])
        )

    def _pump_when_due(self) -> None:
        self._is_pump_due = False
        try:
            self._pump()
            if self._has_freed_places:
                self._has_freed_places = False
                self._turns.wake_others(self)
        except Exception as error:
            self.fail(error)

    def _postpone(self, pending: PendingRequest, later: SendLater) -> None:
        # A record that is refused again and again says little about the load.
        if later.overloaded and pending.refusals <= 2:
            # With nothing left to cut, and no other request passing, all must wait.
            self._paused |= self.most_in_flight == 1 and not self._in_flight
            self._limit.overloaded(pending.sent_at, len(self._in_flight) + 1)
        loop = asyncio.get_running_loop()
        self._waiting[pending] = loop.call_later(later.delay_s, self._resume, pending)

    def _resume(self, pending: PendingRequest) -> None:
        del self._waiting[pending]
        self._paused = False
        self._ready.appendleft(pending)
        self._pump()

    async def _halt(self) -> None:
        self._serving = None
        self._ready.extendleft(one for one in self._fetcher.stop() if not self._batch_of(one))
        for sending in self._in_flight.values():
            sending.cancel()
        if self._in_flight:
            await asyncio.wait(self._in_flight.values(), timeout=5)

    def _after_death(self, cause: str) -> None:
        suspects = list(self._in_flight)
        self._in_flight.clear()
        for pending, timer in list(self._waiting.items()):
            timer.cancel()
            self._resume(pending)
            pending.refusals = 0
        self._trial = []
        self._quarantine_if_proven(suspects, ENGINE_DEATH_BLAME * self._turns.is_alone(self), cause)
        self._note(suspects)

    def _quarantine_if_proven(
        self, suspects: list[PendingRequest], weight: int, cause: str
    ) -> None:
        if culprit := self._isolation.died_with(suspects, weight):
            self._fetcher.forget(culprit)
            message = f"The engine died or hung each time it ran this record alone. {cause}"
            self._finish(
                culprit, Result.error(ErrorCode.ENGINE_CRASH, message, culprit.attempts + 2)
            )

    def _note(self, suspects: list[PendingRequest]) -> None:
        """Mark the suspects in their tasks' notes, in place of earlier ones."""
        tasks = {pending.task for pending in suspects}
        for task in tasks | self._noted:
            blame = {
                pending.positions[0]: pending.blame for pending in task.requests if pending.blame
            }
            task.notes = Notes([one.positions[0] for one in suspects if one.task is task], blame)
        self._noted = tasks
