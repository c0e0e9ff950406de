"""Measures how fast a replica works, in ways that do not depend on how long its answers are."""

import itertools
import operator
import time
from collections import deque
from collections.abc import Collection, Mapping

from batchgen.records import Request, Result
from batchgen.replica.pacing import BYTES_PER_TOKEN
from batchgen.replica.tasks import PendingRequest
from batchgen.requests.kinds import KINDS
from batchgen.scheduler.messages import Rate

_REMEMBERED_ANSWERS = 256
_REMEMBERED_LOOKS = 40
# Work is counted in tokens of an answer, each of which takes as long as this many of a prompt.
_PROMPT_TOKENS = 32

_Tokens = tuple[int | None, int | None]
_sent_at = operator.attrgetter("sent_at")
_tokens = operator.attrgetter("prompt_tokens", "completion_tokens")


class Rates:
    def __init__(self) -> None:
        self._answers: deque[tuple[float, float, _Tokens]] = deque(maxlen=_REMEMBERED_ANSWERS)
        self._steps: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED_LOOKS)

    @property
    def answered_at(self) -> float:
        return self._answers[-1][1] if self._answers else 0

    def answered(self, requests: list[PendingRequest], results: list[Result]) -> None:
        now = time.monotonic()
        self._answers.extend(
            zip(map(_sent_at, requests), itertools.repeat(now), map(_tokens, results))
        )

    def progressed(self, seconds: float, steps: int) -> None:
        """Takes how far `Engine.progress` moved in a span in which the engine had requests."""
        self._steps.append((seconds, steps))

    def answers_per_s(self) -> float:
        since = self._answers[0][1] if self._answers else 0
        return _per_second(len(self._answers), time.monotonic() - since)

    def latency_s(self, in_flight: Collection[PendingRequest]) -> float:
        """Returns the mean over the latest answers, and over requests in flight so far."""
        now = time.monotonic()
        spans = [end - sent for sent, end, _ in self._answers]
        spans += [now - pending.sent_at for pending in in_flight]
        return sum(spans) / max(1, len(spans))

    def measure(self, in_flight: Mapping[PendingRequest, Request]) -> dict[Rate, float]:
        """Leaves out those that cannot be told yet."""
        now, rates = time.monotonic(), dict[Rate, float]()
        if self._answers:
            sent, ended, tokens = zip(*self._answers, strict=True)
            work = sum(_work(prompt or 0, answer or 0) for prompt, answer in tokens)
            since = ended[0] if len(ended) == _REMEMBERED_ANSWERS else min(sent)
            rates["replica"] = _per_second(work, (now if in_flight else ended[-1]) - since)
            rates["request"] = _per_second(work, sum(ended) - sum(sent))
        limits = {one: KINDS[one.kind].answer_tokens(sent.body) for one, sent in in_flight.items()}
        if bounded := {one: limit for one, limit in limits.items() if limit is not None}:
            most = sum(_work(len(one.body) / BYTES_PER_TOKEN, n) for one, n in bounded.items())
            at_best = _per_second(most, sum(now - one.sent_at for one in bounded))
            rates["request"] = min(at_best, rates.get("request", at_best))
        if self._steps:
            seconds, steps = map(sum, zip(*self._steps, strict=True))
            rates["steps"] = _per_second(steps, seconds)
        return rates


def _work(prompt_tokens: float, answer_tokens: int) -> float:
    return 1 + prompt_tokens / _PROMPT_TOKENS + answer_tokens


def _per_second(amount: float, seconds: float) -> float:
    return amount / max(seconds, 1e-6)
