"""Counts what a job has spent, and holds that against its limits."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from batchgen.errors import LimitError
from batchgen.spec.job import EngineSpec, Job


class Spending(Struct, frozen=True):
    """Counts every try, whether or not its answer is in the results."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated_tokens: int = 0  # how many of the tokens above no engine has reported
    failed_records: int = 0
    gpu_hours: float = 0
    # Of the above, what a cascade's cheap model has spent.
    cheap_prompt_tokens: int = 0
    cheap_completion_tokens: int = 0
    cheap_gpu_hours: float = 0

    @classmethod
    def estimate(cls, prompt_tokens: int, completion_tokens: int) -> "Spending":
        return cls(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def cheap_tokens(self) -> int:
        return self.cheap_prompt_tokens + self.cheap_completion_tokens

    @property
    def cheap_part(self) -> "Spending":
        return Spending(
            prompt_tokens=self.cheap_prompt_tokens,
            completion_tokens=self.cheap_completion_tokens,
            gpu_hours=self.cheap_gpu_hours,
        ).by_cheap_model()

    def by_cheap_model(self) -> "Spending":
        """Charges all of it to the cheap model, whose failures the main model takes over."""
        return replace(
            self,
            failed_records=0,
            cheap_prompt_tokens=self.prompt_tokens,
            cheap_completion_tokens=self.completion_tokens,
            cheap_gpu_hours=self.gpu_hours,
        )

    def cost(self, job: Job) -> float | None:
        """Returns None if the job names no price."""
        job = job.main_job
        main = job.engine
        if job.cascade is None:
            return self._cost_on(main, main.price_per_gpu_hour) if main.has_price else None
        cheap = job.cascade.engine
        if not (main.has_price or cheap.has_price):
            return None
        cheap_gpu_price = cheap.price_per_gpu_hour
        if cheap_gpu_price is None:  # both models run on the same cluster
            cheap_gpu_price = main.price_per_gpu_hour
        main_cost = (self - self.cheap_part)._cost_on(main, main.price_per_gpu_hour)
        return main_cost + self.cheap_part._cost_on(cheap, cheap_gpu_price)

    def _cost_on(self, engine: EngineSpec, price_per_gpu_hour: float | None) -> float:
        cost = self.gpu_hours * (price_per_gpu_hour or 0)
        if price := engine.price_per_million_tokens:
            cost += self.prompt_tokens * price.prompt / 1e6
            cost += self.completion_tokens * price.completion / 1e6
        return cost

    def __add__(self, other: "Spending") -> "Spending":
        return self._combine(other, operator.add)

    def __sub__(self, other: "Spending") -> "Spending":
        return self._combine(other, operator.sub)

    def __mul__(self, times: int) -> "Spending":
        return Spending(*(value * times for value in astuple(self)))

    def at_least(self, other: "Spending") -> "Spending":
        """Returns the larger of the two in each field."""
        return self._combine(other, max)

    def at_most(self, other: "Spending") -> "Spending":
        """Returns the smaller of the two in each field."""
        return self._combine(other, min)

    def _combine(self, other: "Spending", operation: Callable[[Any, Any], Any]) -> "Spending":
        return Spending(*map(operation, astuple(self), astuple(other)))


class Usage(NamedTuple):
    limit: float
    used: float


def limits_reached(job: Job, spent: Spending) -> dict[str, float]:
    """Returns the keys under `limits` that have been reached, each with the amount used."""
    return {key: used for key, limit, used in _usage(job, spent) if used >= limit}


def exceeds_share(job: Job, spent: Spending, share: float) -> bool:
    """Tells whether `spent` is more than that share of any limit."""
    return any(used > limit * share for _, limit, used in _usage(job, spent))


def usage_of(job: Job, spent: Spending) -> dict[str, Usage]:
    """Returns what `spent` uses of each key that is set under `limits`."""
    return {key: Usage(limit, used) for key, limit, used in _usage(job, spent)}


def _usage(job: Job, spent: Spending) -> list[tuple[str, float, float]]:
    """Returns the key, the limit and the amount used, for each limit that is set."""
    limits = job.limits
    cost = spent.cost(job) if limits.max_cost is not None else None
    max_failed = limits.max_failed_records
    if max_failed == 0:  # the job stops at its first failure, and not before it starts
        max_failed = 1
    usage = (
        ("max_tokens", limits.max_tokens, spent.tokens),
        ("max_cost", limits.max_cost, cost or 0),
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
