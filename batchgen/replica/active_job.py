"""Represents one job in an engine's loop: what it sends next, and what state it is in."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Literal

import msgspec

from batchgen.engines.base import DEFAULT_CONCURRENCY, EngineDied
from batchgen.errors import LimitError, UsageError
from batchgen.records import InvalidRecord, Request
from batchgen.replica import suspects
from batchgen.replica.budget import Budget
from batchgen.replica.grammar_check import GrammarCheck
from batchgen.replica.health import Health
from batchgen.replica.host import NextSeed
from batchgen.replica.meter import Meter
from batchgen.replica.pacing import ConcurrencyLimit, Pacer
from batchgen.replica.preparing import Preparer
from batchgen.replica.rates import Rates
from batchgen.replica.recent_errors import RecentErrors
from batchgen.replica.request_queue import RequestQueue
from batchgen.replica.restarts import EngineUnusable, Restarts
from batchgen.replica.senders import Replies, Senders
from batchgen.replica.settling import Finish, Settler
from batchgen.replica.shares import Demand
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.replica.tenant_keys import body_to_send
from batchgen.requests import grammars
from batchgen.spec.job import Job

if TYPE_CHECKING:
    from batchgen.replica.loop import EngineLoop

# No new task is taken while this many times the job's share are backing off.
_MAX_BACKING_OFF = 8
# Nor while the requests that wait, here and in the engine, will last this long.
_BACKLOG_S = 3.0
_WARM_UP_SAMPLES = 3

# For a program's request that may kill the replica. It is "noted" in the journal before it is sent,
# together with others, or it is noted and sent "alone".
Precaution = Literal["noted", "alone"]

_decode = msgspec.json.Decoder().decode


class ActiveJob:
    """Outlives the engines that it runs on."""

    def __init__(
        self,
        job: Job,
        loop: "EngineLoop",
        budget: Budget,
        finish: Finish,
        save: Callable[[], Awaitable[None]],
        next_seed: NextSeed,
    ) -> None:
        self._job = job
        self._tenant = job.tenant
        self._loop = loop
        self._budget = budget
        self.next_seed = next_seed
        self.stall_timeout_s = job.retry.stall_timeout_s

        self.queue = RequestQueue(loop.wake)
        self.pacer = Pacer(job.engine, loop.wake)
        self.rates = Rates()
        self.errors = RecentErrors()
        self.meter = Meter()
        self.restarts = Restarts()
        self.health = Health(loop.host, job, self.pacer, budget)
        self.suspects = suspects.Suspects(self.queue, finish, save, self._in_background)
        self._limit = ConcurrencyLimit()
        self._settler = Settler(
            job=job,
            queue=self.queue,
            health=self.health,
            budget=budget,
            pacer=self.pacer,
            limit=self._limit,
            rates=self.rates,
            errors=self.errors,
            finish=finish,
            fail=self.fail,
        )
        self._preparer = Preparer(
            job.input, self.queue, self._settler, GrammarCheck(job, self.health)
        )

        self._share = DEFAULT_CONCURRENCY  # of the engine's capacity
        self._left_share_unused = False
        self._task_size = 0  # the requests of its latest task
        self._may_need_preparing = bool(job.input.media_paths)
        self._noted_calls: list[PendingRequest] = []  # the latest batch of "noted" requests
        self._senders: Senders | None = None
        self._replies: Replies = []
        self._background: set[asyncio.Task[None]] = set()
        self._warming_up: asyncio.Task[None] | None = None
        self._admitting: asyncio.Task[None] | None = None
        self._checking_health: asyncio.Task[None] | None = None
        self._moved_at = time.monotonic()  # when it was last known not to be stalled

        self.is_warm = False  # the current engine has answered its warm-up
        self.is_held = False  # it may send nothing but a trial
        self.recomputed_tokens = 0
        self.first_request_at: float | None = None
        self.death: EngineDied | None = None  # for the loop to act on
        # Its result is the error that ends the job on this replica.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.has_engine = asyncio.Event()  # set once the first one has loaded
        self.wants_task = asyncio.Event()  # set while another task would be welcome
        self.wants_task.set()

    # The worker and the job's program call these.

    def add(self, task: OpenTask, deaths: int) -> None:
        """`deaths` counts the replicas that have died while they ran the task."""
        self._before_adding(task.requests)
        positions = set(task.notes.suspects)
        suspected = [pending for pending in task.requests if pending.position in positions]
        others = [pending for pending in task.requests if pending.position not in positions]
        if deaths >= suspects.SUSPICIOUS_DEATHS:
            others = self._add_trials(suspected, others, deaths)
        elif suspected:
            self._loop.isolation.add(self, suspected)
        self.queue.ready.extend(others)
        self._task_size = len(task.requests)
        self._update_wants_task()

    def add_call(self, pending: PendingRequest, precaution: Precaution | None) -> None:
        """Takes one request of a program."""
        self._before_adding([pending])
        if precaution is None:
            self.queue.ready.append(pending)
        elif precaution == "alone":
            self._loop.isolation.add(self, [pending])
        elif self._loop.isolation.is_last(self, self._noted_calls):
            self._noted_calls.append(pending)
        else:
            self._noted_calls = [pending]
            self._loop.isolation.add(self, self._noted_calls)

    def drop(self, task: OpenTask) -> None:
        """Gives up the requests of a task that another replica has finished."""
        self.suspects.forget(task)
        self.withdraw(set(task.requests))

    def withdraw(self, unwanted: set[PendingRequest]) -> None:
        if unwanted:
            self._give_up_tries(unwanted & self.queue.sent.keys())
            self.queue.remove(unwanted)
            self._loop.isolation.forget(self, unwanted)

    @property
    def max_in_flight(self) -> int:
        return self._limit.within(self._share)

    @property
    def has_work(self) -> bool:
        return bool(self.queue.in_flight) or self._has_unsent

    @property
    def stalled_s(self) -> float:
        """Returns how long it has held requests, with no answer and no token."""
        if not self.has_work:
            return 0
        return time.monotonic() - max(self._moved_at, self.rates.answered_at)

    @property
    def state(self) -> str:
        if self._loop.host.is_reserving:
            return "waiting for GPUs on several nodes"
        if self.is_warm:
            return "running"
        if self._warming_up:
            return "waiting for the engine to answer"
        if self._senders:
            return "waiting for input"
        if self.has_engine.is_set():
            return "restarting the engine"
        return "connecting" if self._job.engine.base_url else "loading the model"

    # The loop calls these.

    def demand(self) -> Demand:
        in_flight = self.queue.in_flight
        may_send = self.is_warm and not self.is_held and not self.queue.is_paused
        more = len(self.queue.ready) if may_send else 0
        if self._left_share_unused:
            more = min(more, 1)
        if tenant := self._tenant:
            return Demand(tenant.team, tenant.deadline, in_flight + more, in_flight)
        # A job that no team sent is a team by itself.
        return Demand(team=id(self), deadline=0, wanted=in_flight + more, in_flight=in_flight)

    def submit(self, senders: Senders, share: int) -> None:
        """Sends its next requests, until `share` of them are in flight."""
        if self._senders is not senders:
            self._senders = senders
            self.death = None  # word of the last engine's death may have come late
        self._share = share
        self.has_engine.set()
        try:
            if not self.is_warm:
                self._begin_warm_up()
            elif requests := self._take_next():
                self._budget.sent(requests)
                self.queue.sent.update(requests)
                senders.submit(requests, self._replies)
            self._note_unused_share()
            self._update_wants_task()
        except Exception as error:
            self.fail(error)

    def settle(self) -> None:
        if self._replies:
            replies = self._replies.copy()
            self._replies.clear()
            try:
                self._settler.settle(replies)
            except Exception as error:
                self.fail(error)

    def observe(
        self, span_s: float, steps: int | None, recomputed: int, queued: int | None
    ) -> None:
        """Takes what the engine has done in the latest span of time, and how its queue stands."""
        if not self.is_warm:
            return
        in_flight = self.queue.in_flight
        if in_flight:
            self.recomputed_tokens += recomputed
            if steps is not None:
                self.rates.progressed(span_s, steps)
        # Waiting for files, for a limit on the rate or for another job is no stall.
        waits_for_others = self.is_held or not self._share
        is_held_up = bool(self.queue.preparing) or self.pacer.is_on or waits_for_others
        if steps or (is_held_up and not in_flight):
            self._moved_at = time.monotonic()
        if self.pacer.is_on:  # it holds requests back, so the engine's queue shows nothing
            queued = None
        lacks_requests = not self._has_unsent and in_flight < self.max_in_flight
        self.meter.sample(queued, lacks_requests)

    def check_health(self) -> None:
        if self._job.engine.request_timeout_s:
            return  # the requests' own timeouts will lead to a check
        if not _is_running(self._checking_health):
            self._checking_health = self._in_background(self.health.confirm())

    def fail(self, error: Exception) -> None:
        """Takes the engine's death, or what ends the job."""
        if isinstance(error, EngineDied):
            self.death = self.death or error
        elif not self.failure.done():
            self.failure.set_result(error)
        self._loop.wake()

    def fail_with_engine(self, error: Exception) -> None:
        """Takes what kept the engine from starting."""
        if isinstance(error, UsageError | LimitError):  # every replica would meet it
            self.fail(error)
        else:
            self.fail(EngineUnusable(error))

    def leave_engine(self) -> list[PendingRequest]:
        """Returns the requests that were in flight."""
        self.settle()
        self._give_up_tries(list(self.queue.sent))
        for task in (self._warming_up, self._checking_health):
            if task:
                task.cancel()
        self.health.reset()
        self._senders = None
        self._warming_up = None
        self.is_warm = False
        return self.queue.recall()

    def count_death(self, death: EngineDied, *, while_starting: bool) -> None:
        try:
            self.restarts.note_death(death, while_starting=while_starting)
        except EngineUnusable as error:
            self.fail(error)

    def close(self) -> None:
        self.leave_engine()
        for task in self._background:
            task.cancel()

    def _add_trials(
        self, suspected: list[PendingRequest], others: list[PendingRequest], deaths: int
    ) -> list[PendingRequest]:
        """Searches a task that kills whole replicas. Returns the requests to send as usual.

        A dead replica cannot say what was in flight, so requests go in batches that are named in
        the journal first. Batches leave the engine underused, so only the next few go that way.
        """
        batch_size = self.max_in_flight
        careful_count = min(len(others), batch_size * 2**deaths)
        batches = self.suspects.narrow(suspected, suspects.UNCERTAIN_BLAME, suspects.REPLICA_DIED)
        for start in range(0, careful_count, batch_size):
            batches.append(others[start : start + batch_size])
        for batch in batches:
            self._loop.isolation.add(self, batch)
        return others[careful_count:]

    def _take_next(self) -> dict[PendingRequest, Request]:
        unsent = self._queue_to_send()
        if not unsent or not self._may_spend():
            return {}
        count = self.max_in_flight - self.queue.in_flight if self._share else 0
        if self.pacer.is_on:
            count = min(count, self.pacer.allowance())
        if self._may_need_preparing:
            taken = self._preparer.take_prepared(unsent, count)
        else:
            taken = [unsent.popleft() for _ in range(min(count, len(unsent)))]

        now = time.monotonic()
        needs_room = self._job.request.on_overflow == "truncate"
        requests = {}
        for pending in taken:
            pending.sent_at = now
            body = _decode(pending.prepared_body or pending.body)
            requests[pending] = Request(pending.kind, body, needs_room)
        if self._tenant or self._job.request.credentials:
            self._add_unstored_fields(requests)
        if self.pacer.is_on:
            for pending, request in requests.items():
                pending.paced_tokens = self.pacer.charge(request, len(pending.body))
        return requests

    def _note_unused_share(self) -> None:
        """If its pacer or its files keep it from using its share, other jobs should get it."""
        could_send = self.is_warm and not self.is_held and bool(self.queue.ready)
        self._left_share_unused = could_send and self.queue.in_flight < self._share

    def _queue_to_send(self) -> deque[PendingRequest] | None:
        """Returns None if nothing may go now. A trial waits until the journal names it."""
        if self.queue.is_paused:
            return None
        if self.queue.trial:
            return self.queue.trial if self.suspects.are_saved else None
        return None if self.is_held else self.queue.ready

    def _may_spend(self) -> bool:
        if _is_running(self._admitting):
            return False
        if self._budget.can_send_now():
            return True
        self._admitting = self._in_background(self._budget.admit())
        return False

    def _add_unstored_fields(self, requests: dict[PendingRequest, Request]) -> None:
        for pending, request in list(requests.items()):
            try:
                request.body = body_to_send(request.body, self._job)
            except InvalidRecord as error:
                del requests[pending]
                self._settler.settle_unsent(pending, error)

    def _give_up_tries(self, sent: Collection[PendingRequest]) -> None:
        if sent and self._senders:
            self._senders.cancel(sent)
            self._budget.lost(len(sent))

    def _before_adding(self, requests: list[PendingRequest]) -> None:
        if not self.has_work:
            self._moved_at = time.monotonic()
        if not self._may_need_preparing:
            self._may_need_preparing = grammars.may_be_in([pending.body for pending in requests])
        self._loop.wake()

    def _begin_warm_up(self) -> None:
        """Takes a few requests of one kind as samples, once there is any work."""
        if self._warming_up:
            return
        queued = [*self.queue.ready, *self.queue.trial, *self._loop.isolation.suspects_of(self)]
        if not queued:
            return
        kind: str = self._job.request.kind
        if not any(pending.kind == kind for pending in queued):
            kind = queued[0].kind
        of_that_kind = (pending for pending in queued if pending.kind == kind)
        chosen = itertools.islice(of_that_kind, _WARM_UP_SAMPLES)
        samples = [Request(kind, _decode(pending.body)) for pending in chosen]
        self._warming_up = self._in_background(self._warm_up(samples))

    async def _warm_up(self, samples: list[Request]) -> None:
        try:
            await self.health.warm_up(samples, first=not self.restarts.has_started)
        except Exception as error:
            # If the engine serves another job, the trouble is this job's own.
            if isinstance(error, EngineDied) or any(job.is_warm for job in self._loop.jobs):
                raise
            self.fail_with_engine(error)
            return
        self.is_warm = True
        self.restarts.note_start()
        self.meter.restart()
        self.first_request_at = self.first_request_at or time.time()

    def _in_background(self, work: Awaitable[None]) -> "asyncio.Task[None]":
        """Runs `work` beside the loop, and wakes the loop at its end. An error goes to `fail`."""

        def ended(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            error = None if task.cancelled() else task.exception()
            if isinstance(error, Exception):
                self.fail(error)
            self._loop.wake()

        task = asyncio.ensure_future(work)
        task.add_done_callback(ended)
        self._background.add(task)
        return task

    @property
    def _has_unsent(self) -> bool:
        return self.queue.has_unsent or self._loop.isolation.has_suspects(self)

    def _update_wants_task(self) -> None:
        # The next task is asked for in time: with half an engine or a quarter of a task to go.
        min_ready = max(self.max_in_flight // 2, self._task_size // 4, 1)
        has_enough = (
            len(self.queue.ready) >= min_ready
            or len(self.queue.backing_off) > max(1, self._share) * _MAX_BACKING_OFF
            or self._loop.isolation.has_suspects(self)
            or self._has_backlog()
        )
        if has_enough:
            self.wants_task.clear()
        else:
            self.wants_task.set()

    def _has_backlog(self) -> bool:
        """Tells whether the requests that wait, here and in the engine, will last for a while.

        Another task would then only wait too, when another replica might have run it.
        """
        min_backlog = self._share // 8
        if not (self.is_warm and self._senders):
            return len(self.queue.ready) > min_backlog
        queued = self._senders.engine.queued()
        if queued is None:
            return False
        answered_soon = _BACKLOG_S * self.rates.answers_per_s()
        return len(self.queue.ready) + queued > max(min_backlog, answered_soon)


def _is_running(task: "asyncio.Task[None] | None") -> bool:
    return task is not None and not task.done()
