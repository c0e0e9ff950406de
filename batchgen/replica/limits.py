"""Decides how many requests may be in flight, how often one starts and how long to back off."""

import asyncio
import math
import random
import time

from batchgen.records import Request, max_tokens
from batchgen.spec.job import EngineSpec

# A ceiling set after a death is doubled each time the engine has lived this long.
_CALM_S = 600.0
_MAX_BACKOFF_S = 30.0
BYTES_PER_TOKEN = 4


class Limit:
    """Falls by a share on overload, and climbs by one for each round of answers."""

    def __init__(self) -> None:
        self._window = math.inf
        self._lowered_at = -math.inf
        self._ceiling = math.inf
        self._ceiling_set_at = 0.0

    def within(self, capacity: int) -> int:
        return max(1, int(min(capacity, self._window, self._ceiling)))

    def answered(self) -> None:
        self._window += 1 / self._window

    def overloaded(self, sent_at: float, in_flight: int) -> None:
        # Requests sent before the last cut say nothing about the new limit.
        if sent_at > self._lowered_at:
            self._window = max(1.0, min(self._window, in_flight) * 0.7)
            self._lowered_at = time.monotonic()

    def cap(self, ceiling: int) -> None:
        self._ceiling, self._ceiling_set_at = max(1, ceiling), time.monotonic()

    def relax(self) -> None:
        if time.monotonic() - self._ceiling_set_at > _CALM_S:
            self._ceiling, self._ceiling_set_at = self._ceiling * 2, time.monotonic()


class Pacer:
    """Holds one replica to its share of the job's requests and tokens a minute."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self.share_among(1)
        self.is_on = bool(self._request_s or self._token_s)
        self._requests_free_at = self._tokens_free_at = 0.0
        self._turn = asyncio.Lock()

    def share_among(self, replicas: int) -> None:
        self._request_s = 60 * replicas / (self._spec.requests_per_minute or math.inf)
        self._token_s = 60 * replicas / (self._spec.tokens_per_minute or math.inf)

    async def wait(self, request: Request, size: int) -> int:
        """Returns the tokens that were set aside, for `correct`."""
        guess = size // BYTES_PER_TOKEN + (max_tokens(request.body) or 0)
        async with self._turn:
            while (
                wait := max(self._requests_free_at, self._tokens_free_at) - time.monotonic()
            ) > 0:
                await asyncio.sleep(min(wait, 0.25))
            now = time.monotonic()
            self._requests_free_at = now + self._request_s
            self._tokens_free_at = max(self._tokens_free_at, now - 1) + guess * self._token_s
        return guess

    def correct(self, guess: int, used: int) -> None:
        self._tokens_free_at += (used - guess) * self._token_s


def backoff(tries: int, first_s: float, retry_after: float | None = None) -> float:
    delay = min(_MAX_BACKOFF_S, first_s * 2.0 ** min(tries - 1, 16)) * random.uniform(0.5, 1)
    return delay if retry_after is None else retry_after + min(delay, 1 + retry_after / 4)
