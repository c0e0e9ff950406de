"""Forecasts which keys under `limits` a job will reach before its end.

A warning needs a low estimate to pass the limit. The figures that it gives are a likely estimate's.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from batchgen.results.summary import LimitForecast, SideStage
from batchgen.spec.job import Job
from batchgen.state.spending import Spending, usage_of

# The low estimate is at least this much below what was measured.
_MIN_MARGIN = 0.05
# Failures come in bursts, as when a server is still starting. A shorter span shows no rate.
_MIN_FAILURE_SPAN_S = 5


@dataclass(frozen=True)
class Workload:
    """Measures some records. Long requests are sent first, so their number alone would mislead."""

    records: int
    bytes: float

    def __sub__(self, other: "Workload") -> "Workload":
        return Workload(self.records - other.records, self.bytes - other.bytes)


@dataclass(frozen=True)
class Span:
    """Says what was done in a stretch of time that ends now, and what that cost."""

    seconds: float
    done: Workload
    spent: Spending


@dataclass(frozen=True)
class Standing:
    """Says how far a job has come."""

    spent: Spending  # in all its runs
    left: Workload
    total_records: int  # in a retry or a cascade's stage, only those that it runs
    in_flight: int
    whole: Span  # since the pass began
    recent: Span  # the later half of the time since its first answer
    stage: SideStage | None


def forecast_limits(job: Job, now: Standing, warned: Collection[str] = ()) -> list[LimitForecast]:
    """Returns the limit that comes first, first.

    The keys that have been `warned` of need only the likely estimate, so that none flickers.
    """
    recent = now.recent
    if not all(span.done.records > 0 and span.done.bytes > 0 for span in (now.whole, recent)):
        return []
    if now.left.records <= now.in_flight:  # a limit does not stop what has been sent
        return []
    low_rest = _low_rest(now.whole, now).at_most(_low_rest(recent, now))
    low = usage_of(job, now.spent + _as_charged(low_rest, now))
    likely = usage_of(job, now.spent + _as_charged(_likely_rest(recent, now.left), now))
    of_late = usage_of(job, _as_charged(recent.spent, now))

    forecasts = []
    for key, (limit, used) in usage_of(job, now.spent).items():
        deciding = likely if key in warned else low
        if deciding[key].used <= limit or of_late[key].used <= 0:
            continue
        spans_to_limit = max(0, limit - used) / of_late[key].used
        records_left_then = max(0, now.left.records - spans_to_limit * recent.done.records)
        forecast = LimitForecast(
            key=key,
            limit=limit,
            needed=likely[key].used,
            share_done=round(1 - records_left_then / max(now.total_records, now.left.records), 4),
            time_left_s=round(spans_to_limit * recent.seconds),
            stage=now.stage,
        )
        forecasts.append(forecast)
    return sorted(forecasts, key=lambda forecast: (forecast.share_done, forecast.time_left_s))


def _as_charged(spending: Spending, now: Standing) -> Spending:
    return spending.by_cheap_model() if now.stage == "cheap" else spending


def _likely_rest(span: Span, left: Workload) -> Spending:
    """Prompts grow with the requests' bytes, answers with their number, and GPU time with both."""
    by_records = left.records / span.done.records
    by_bytes = left.bytes / span.done.bytes
    spent = span.spent
    rest = Spending(
        prompt_tokens=round(spent.prompt_tokens * by_bytes),
        completion_tokens=round(spent.completion_tokens * by_records),
        failed_records=round(spent.failed_records * by_records),
    )
    by_tokens = rest.tokens / spent.tokens if spent.tokens else by_records
    return replace(rest, gpu_hours=spent.gpu_hours * by_tokens)


def _low_rest(span: Span, now: Standing) -> Spending:
    """Takes whichever measure of the work gives less, and allows for chance."""
    done = span.done
    spent = span.spent
    spans_left = min(now.left.records / done.records, now.left.bytes / done.bytes)
    times = spans_left * _certain_share(done.records)
    # The GPUs have also worked on the requests in flight, which do not count as done.
    finished_share = done.records / (done.records + now.in_flight)
    failures = 0.0
    if span.seconds >= _MIN_FAILURE_SPAN_S:
        failures = spent.failed_records * _certain_share(spent.failed_records)
    return Spending(
        prompt_tokens=int(spent.prompt_tokens * times),
        completion_tokens=int(spent.completion_tokens * times),
        failed_records=int(failures * spans_left),
        gpu_hours=spent.gpu_hours * finished_share * times,
    )


def _certain_share(count: int) -> float:
    """Returns what is left of a rate that rests on `count` events, less two standard errors."""
    if count <= 0:
        return 0
    margin = max(_MIN_MARGIN, 2 / math.sqrt(count))
    return max(0, 1 - margin)
