"""Holds a job's requests on a replica. Each is in exactly one place until it has its result."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection

from batchgen.records import Request
from batchgen.replica.tasks import PendingRequest


class RequestQueue:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.ready: deque[PendingRequest] = deque()
        self.trial: deque[PendingRequest] = deque()  # suspects that go before all others
        self.preparing: dict[PendingRequest, asyncio.Task[None]] = {}
        self.sent: dict[PendingRequest, Request] = {}
        # Their tries have failed, and it is not known yet whether the engine is at fault.
        self.diagnosing: dict[PendingRequest, asyncio.Task[None]] = {}
        self.backing_off: dict[PendingRequest, asyncio.TimerHandle] = {}
        self.is_paused = False  # nothing is sent until the next back-off ends

    @property
    def in_flight(self) -> int:
        return len(self.sent) + len(self.diagnosing)

    @property
    def has_unsent(self) -> bool:
        return bool(self.ready or self.trial or self.preparing or self.backing_off)

    @property
    def is_on_trial(self) -> bool:
        """Tells whether a trial has requests that are unsent or unanswered."""
        if self.trial:
            return True
        under_way = (*self.preparing, *self.sent, *self.diagnosing)
        return any(pending.is_on_trial for pending in under_way)

    def put_back(self, pending: PendingRequest) -> None:
        """Makes it the next to go."""
        if pending.is_on_trial:
            self.trial.appendleft(pending)
        else:
            self.ready.appendleft(pending)
        self._wake()

    def back_off(self, pending: PendingRequest, delay_s: float) -> None:
        pending.is_on_trial = False
        loop = asyncio.get_running_loop()
        self.backing_off[pending] = loop.call_later(delay_s, self._end_back_off, pending)

    def remove(self, unwanted: Collection[PendingRequest]) -> None:
        for pending in unwanted:
            self.sent.pop(pending, None)
            for place in (self.preparing, self.diagnosing, self.backing_off):
                if waiting := place.pop(pending, None):
                    waiting.cancel()
        self.ready = deque(pending for pending in self.ready if pending not in unwanted)
        self.trial = deque(pending for pending in self.trial if pending not in unwanted)
        self.is_paused = False
        self._wake()

    def recall(self) -> list[PendingRequest]:
        """Ends every wait for the engine or a timer. Returns the requests that were in flight."""
        in_flight = [*self.diagnosing, *self.sent]
        waiting = [*self.preparing, *self.backing_off]
        self.remove({*in_flight, *waiting})
        for pending in reversed(waiting):
            pending.refusals = 0
            self.put_back(pending)
        return in_flight

    def _end_back_off(self, pending: PendingRequest) -> None:
        del self.backing_off[pending]
        self.is_paused = False
        self.put_back(pending)
