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
_REMEMBERED_SPANS = 40
# Work is counted in tokens of an answer, each of which takes as long as this many of a prompt.
_PROMPT_TOKENS_PER_WORK = 32
_MIN_SECONDS = 1e-6

# When it was sent, when it was answered, and the tokens of its prompt and its answer. This is a
# plain tuple because there is one for each record.
_Answer = tuple[float, float, tuple[int | None, int | None]]
_sent_at = operator.attrgetter("sent_at")
_tokens = operator.attrgetter("prompt_tokens", "completion_tokens")


class Rates:
    def __init__(self) -> None:
        self._answers: deque[_Answer] = deque(maxlen=_REMEMBERED_ANSWERS)
        self._spans: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED_SPANS)  # seconds, steps
        self.answered_at = 0.0  # when the latest answer came

    def answered(self, requests: list[PendingRequest], results: list[Result]) -> None:
        now = time.monotonic()
        self.answered_at = now
        self._answers.extend(
            zip(map(_sent_at, requests), itertools.repeat(now), map(_tokens, results))
        )

    def progressed(self, seconds: float, steps: int) -> None:
        """Takes how far `Engine.progress` moved in a span in which the engine had requests."""
        self._spans.append((seconds, steps))

    def answers_per_s(self) -> float:
        if not self._answers:
            return 0.0
        _, oldest_answered_at, _ = self._answers[0]
        return _per_second(len(self._answers), time.monotonic() - oldest_answered_at)

    def latency_s(self, in_flight: Collection[PendingRequest]) -> float:
        """Returns the mean over the latest answers, and over requests in flight so far."""
        now = time.monotonic()
        waits = [answered_at - sent_at for sent_at, answered_at, _ in self._answers]
        waits += [now - pending.sent_at for pending in in_flight]
        return sum(waits) / max(1, len(waits))

    def measure(self, in_flight: Mapping[PendingRequest, Request]) -> dict[Rate, float]:
        """Leaves out the rates that cannot be told yet."""
        now = time.monotonic()
        rates: dict[Rate, float] = {}
        if self._answers:
            rates.update(self._rates_of_answers(until=now if in_flight else self.answered_at))
        # Requests that take long show that the replica is slow before any of them is answered.
        best_case = _best_request_rate(in_flight, now)
        if best_case is not None:
            rates["request"] = min(best_case, rates.get("request", best_case))
        if self._spans:
            seconds, steps = zip(*self._spans, strict=True)
            rates["steps"] = _per_second(sum(steps), sum(seconds))
        return rates

    def _rates_of_answers(self, until: float) -> dict[Rate, float]:
        sent_times, answer_times, tokens = zip(*self._answers, strict=True)
        work = sum(_work(prompt or 0, answer or 0) for prompt, answer in tokens)
        # Once answers have been forgotten, so has the work that was done before the oldest one.
        has_forgotten_some = len(self._answers) == _REMEMBERED_ANSWERS
        since = answer_times[0] if has_forgotten_some else min(sent_times)
        return {
            "replica": _per_second(work, until - since),
            "request": _per_second(work, sum(answer_times) - sum(sent_times)),
        }


def _best_request_rate(in_flight: Mapping[PendingRequest, Request], now: float) -> float | None:
    """Returns their rate if all ended now, at their longest. It is None if none has a limit."""
    max_work = []
    waits = []
    for pending, request in in_flight.items():
        max_answer_tokens = KINDS[pending.kind].answer_tokens(request.body)
        if max_answer_tokens is not None:
            max_work.append(_work(len(pending.body) / BYTES_PER_TOKEN, max_answer_tokens))
            waits.append(now - pending.sent_at)
    return _per_second(sum(max_work), sum(waits)) if waits else None


def _work(prompt_tokens: float, answer_tokens: int) -> float:
    return 1 + prompt_tokens / _PROMPT_TOKENS_PER_WORK + answer_tokens


def _per_second(amount: float, seconds: float) -> float:
    return amount / max(seconds, _MIN_SECONDS)
