"""Counts what a job has spent, and holds that against its limits."""

import operator
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from batchgen.errors import LimitError
from batchgen.spec.job import EngineSpec, Job


class Spending(Struct, frozen=True):
    """Counts every try, whether or not its answer is in the results."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated_tokens: int = 0  # how many of the tokens above no engine has reported
    failed_records: int = 0
    gpu_hours: float = 0

    @classmethod
    def estimate(cls, prompt_tokens: int, completion_tokens: int) -> "Spending":
        return cls(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def cost(self, spec: EngineSpec) -> float | None:
        """Returns None if the job names no price."""
        cost = self.gpu_hours * (spec.price_per_gpu_hour or 0)
        if price := spec.price_per_million_tokens:
            cost += self.prompt_tokens * price.prompt / 1e6
            cost += self.completion_tokens * price.completion / 1e6
        return cost if spec.has_price else None

    def __add__(self, other: "Spending") -> "Spending":
        return self._combine(other, operator.add)

    def __sub__(self, other: "Spending") -> "Spending":
        return self._combine(other, operator.sub)

    def __mul__(self, times: int) -> "Spending":
        return Spending(*(value * times for value in astuple(self)))

    def at_least(self, other: "Spending") -> "Spending":
        """Returns the larger of the two in each field."""
        return self._combine(other, max)

    def _combine(self, other: "Spending", operation: Callable[[Any, Any], Any]) -> "Spending":
        return Spending(*map(operation, astuple(self), astuple(other)))


def limits_reached(job: Job, spent: Spending) -> dict[str, float]:
    """Returns the keys under `limits` that have been reached, each with the amount used."""
    return {key: used for key, limit, used in _usage(job, spent) if used >= limit}


def exceeds_share(job: Job, spent: Spending, share: float) -> bool:
    """Tells whether `spent` is more than that share of any limit."""
    return any(used > limit * share for _, limit, used in _usage(job, spent))


def _usage(job: Job, spent: Spending) -> list[tuple[str, float, float]]:
    """Returns the key, the limit and the amount used, for each limit that is set."""
    limits = job.limits
    max_failed = limits.max_failed_records
    if max_failed == 0:  # the job stops at its first failure, and not before it starts
        max_failed = 1
    usage = (
        ("max_tokens", limits.max_tokens, spent.tokens),
        ("max_cost", limits.max_cost, spent.cost(job.engine) or 0),
        ("max_gpu_hours", limits.max_gpu_hours, spent.gpu_hours),
        ("max_failed_records", max_failed, spent.failed_records),
    )
    return [(key, limit, used) for key, limit, used in usage if limit is not None]


def enforce_limits(job: Job, spent: Spending) -> None:
    reached = limits_reached(job, spent)
    if not reached:
        return
    sentences = []
    for key, used in reached.items():
        limit = getattr(job.limits, key)
        sentences.append(f"limits.{key} is {amount(limit)}, and the job is at {amount(used)}.")
    raise LimitError(
        f"A limit was reached: {' '.join(sentences)}\n"
        "Finished records are saved. Raise the limit, and run the same command to go on.",
        reached,
    )


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
