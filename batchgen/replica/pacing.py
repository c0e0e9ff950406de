"""Decides how many requests may be in flight, how often one starts and how long to back off."""

import asyncio
import math
import random
import time
from collections.abc import Callable

from batchgen.records import Request, Result, max_tokens
from batchgen.spec.job import EngineSpec

# A ceiling that was set after a death is doubled each time the engine has lived this long.
_CALM_S = 600.0
_MAX_BACKOFF_S = 30.0
# A timer may be this late, which must not lower a rate.
_TIMER_SLACK_S = 0.002
# After a lull, this many seconds' worth of tokens may go at once.
_TOKEN_BURST_S = 1
_MAX_PROBE_SLEEP_S = 0.25
_OVERLOAD_FACTOR = 0.7
_MAX_DOUBLINGS = 16
BYTES_PER_TOKEN = 4


class ConcurrencyLimit:
    """Falls by a share when a server is overloaded, and climbs by one for each round of answers."""

    def __init__(self) -> None:
        self._limit = math.inf
        self._lowered_at = -math.inf

    @property
    def is_lowest(self) -> bool:
        return self._limit < 2

    def within(self, capacity: int) -> int:
        return max(1, int(min(capacity, self._limit)))

    def answered(self, count: int) -> None:
        self._limit += count / self._limit

    def overloaded(self, sent_at: float, in_flight: int) -> None:
        # Requests sent before the last cut say nothing about the new limit.
        if sent_at > self._lowered_at:
            self._limit = max(1.0, min(self._limit, in_flight) * _OVERLOAD_FACTOR)
            self._lowered_at = time.monotonic()


class Ceiling:
    """Keeps an engine below the load at which it died, and is lifted over time."""

    def __init__(self) -> None:
        self._max_load = math.inf
        self._set_at = 0.0

    def lower_to(self, max_load: int) -> None:
        self._max_load = max(1, max_load)
        self._set_at = time.monotonic()

    def within(self, capacity: int) -> int:
        if self._max_load < math.inf and time.monotonic() - self._set_at > _CALM_S:
            self._max_load *= 2
            self._set_at = time.monotonic()
        return max(1, int(min(capacity, self._max_load)))


class Pacer:
    """Holds one replica to its share of the job's requests and tokens a minute."""

    def __init__(self, spec: EngineSpec, wake: Callable[[], None]) -> None:
        """After `allowance` or `charge`, `wake` is called as soon as the next request may go."""
        self._spec = spec
        self._wake = wake
        self.share_among(1)
        self.is_on = bool(self._s_per_request or self._s_per_token)
        self._requests_free_at = 0.0
        self._tokens_free_at = 0.0
        self._probes_waiting = 0
        self._timer: asyncio.TimerHandle | None = None

    def share_among(self, replicas: int) -> None:
        self._s_per_request = 60 * replicas / (self._spec.requests_per_minute or math.inf)
        self._s_per_token = 60 * replicas / (self._spec.tokens_per_minute or math.inf)

    def allowance(self) -> int:
        """Returns how many requests may go now: one or none."""
        if self._probes_waiting:
            return 0
        if self._delay_s() <= 0:
            return 1
        self._set_timer()
        return 0

    def charge(self, request: Request, request_bytes: int) -> int:
        """Counts a request that goes now. Returns the tokens that it set aside, for `correct`."""
        now = time.monotonic()
        if now - self._requests_free_at >= _TIMER_SLACK_S:
            self._requests_free_at = now
        self._requests_free_at += self._s_per_request

        guessed_tokens = request_bytes // BYTES_PER_TOKEN + (max_tokens(request.body) or 0)
        self._tokens_free_at = max(self._tokens_free_at, now - _TOKEN_BURST_S)
        self._tokens_free_at += guessed_tokens * self._s_per_token
        self._set_timer()
        return guessed_tokens

    def correct(self, guessed_tokens: int, result: Result) -> None:
        """Replaces the guess that `charge` made by what the request really used."""
        if guessed_tokens and result.prompt_tokens:
            used_tokens = result.prompt_tokens + (result.completion_tokens or 0)
            self._tokens_free_at += (used_tokens - guessed_tokens) * self._s_per_token

    async def wait(self, probe: Request) -> None:
        """Returns when the probe may go. It goes before any record."""
        self._probes_waiting += 1
        try:
            while (delay_s := self._delay_s()) > 0:
                await asyncio.sleep(min(delay_s, _MAX_PROBE_SLEEP_S))
        finally:
            self._probes_waiting -= 1
        self.charge(probe, request_bytes=0)

    def _delay_s(self) -> float:
        return max(self._requests_free_at, self._tokens_free_at) - time.monotonic()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(max(0, self._delay_s()), self._wake)


def backoff(tries: int, first_s: float, retry_after: float | None = None) -> float:
    """Returns a pause that doubles with each try, and is cut at random by up to a half."""
    doublings = min(tries - 1, _MAX_DOUBLINGS)
    delay_s = min(_MAX_BACKOFF_S, first_s * 2.0**doublings) * random.uniform(0.5, 1)
    if retry_after is None:
        return delay_s
    # The server has named a time. A little is added, so that not all requests come back at once.
    max_extra_s = 1 + retry_after / 4
    return retry_after + min(delay_s, max_extra_s)
