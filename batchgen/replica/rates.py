"""Measures how fast a replica works, in ways that do not depend on how long its answers are."""

import time
from collections import deque
from collections.abc import Collection

from batchgen.records import Result
from batchgen.replica.limits import BYTES_PER_TOKEN
from batchgen.replica.tasks import PendingRequest
from batchgen.scheduler.messages import Rate

_REMEMBERED_ANSWERS = 256
_REMEMBERED_LOOKS = 40
# Work is counted in tokens of an answer, each of which takes as long as this many of a prompt.
_PROMPT_TOKENS = 32


class Rates:
    def __init__(self) -> None:
        self._answers: deque[tuple[float, float, float]] = deque(maxlen=_REMEMBERED_ANSWERS)
        self._steps: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED_LOOKS)

    def answered(self, sent_at: float, ended_at: float, result: Result) -> None:
        work = _work(result.prompt_tokens or 0, result.completion_tokens or 0)
        self._answers.append((sent_at, ended_at, work))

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

    def measure(self, in_flight: Collection[PendingRequest]) -> dict[Rate, float]:
        """Leaves out those that cannot be told yet."""
        now, rates = time.monotonic(), dict[Rate, float]()
        if self._answers:
            sent, ended, works = zip(*self._answers, strict=True)
            work = sum(works)
            since = ended[0] if len(ended) == _REMEMBERED_ANSWERS else min(sent)
            rates["replica"] = _per_second(work, (now if in_flight else ended[-1]) - since)
            rates["request"] = _per_second(work, sum(ended) - sum(sent))
        if bounded := [one for one in in_flight if one.answer_limit is not None]:
            most = sum(_work(len(p.body) / BYTES_PER_TOKEN, p.answer_limit or 0) for p in bounded)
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
