"""Makes the scheduler's judgements about replicas, as plain functions over their reports."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from batchgen.scheduler.messages import Rate, Report

# A replica whose report is this late is taken for dead. A mistake only repeats some work.
SILENCE_S = 10.0
# A replica is slow if it is this many times worse than the baseline...
_SLOW_RATIO = 3
# ...and its requests take at least this long.
MIN_SLOW_S = 2.0
_MIN_REPORT_INTERVAL_S = 0.5
_MAX_REPORTS_PER_S = 125
_BUSY_REPLICAS_PER_SPARE = 4


class Pace(Enum):
    KEEPING_UP = "keeping up"
    BEHIND = "behind"  # others run its tasks too, once they have nothing else to do
    STUCK = "stuck"  # others run its tasks next


def report_interval(replicas: int) -> float:
    """Spreads reports out in a large pool, so that their number does not grow with it."""
    return max(_MIN_REPORT_INTERVAL_S, replicas / _MAX_REPORTS_PER_S)


@dataclass(frozen=True)
class Baseline:
    """Holds what is to be expected of a replica in this pool."""

    latency_s: float = math.inf
    rates: dict[Rate, float] = field(default_factory=dict)


def baseline_of(reports: Iterable[Report]) -> Baseline:
    """Takes medians. Of two middle values it takes the better, so the quicker replica counts."""
    measured = [report for report in reports if report.status.records and report.latency_s]
    if not measured:
        return Baseline()
    rates: dict[Rate, list[float]] = defaultdict(list)
    for report in measured:
        for name, rate in report.rates.items():
            rates[name].append(rate)
    return Baseline(
        latency_s=statistics.median_low(report.latency_s for report in measured),
        rates={name: statistics.median_high(values) for name, values in rates.items()},
    )


def pace_of(report: Report, baseline: Baseline, stall_timeout_s: float) -> Pace:
    """Judges whether other replicas should run copies of this replica's tasks.

    A copy finishes sooner only if this replica is much slower by every rate: long answers alone
    lower one rate, and long prompts or a short queue another. A stall may be just one long
    answer, so a stalled replica is stuck only if it is late as well.
    """
    is_late = report.latency_s > max(MIN_SLOW_S, _SLOW_RATIO * baseline.latency_s)
    is_stalled = report.stalled_s > stall_timeout_s
    if is_stalled:
        return Pace.STUCK if is_late else Pace.BEHIND
    if is_late and _is_slow_by_every_rate(report, baseline):
        return Pace.BEHIND
    return Pace.KEEPING_UP


def _is_slow_by_every_rate(report: Report, baseline: Baseline) -> bool:
    return all(
        rate * _SLOW_RATIO < baseline.rates.get(name, math.inf)
        for name, rate in report.rates.items()
    )


def is_proven_stuck(report: Report, stall_timeout_s: float) -> bool:
    """Judges a replica after another has finished one of its tasks, when a short stall will do."""
    return report.status.state == "running" and report.stalled_s > min(SILENCE_S, stall_timeout_s)


def spares_wanted(busy_replicas: int) -> int:
    """Returns how many idle replicas to keep at the end of a job, in case a busy one is lost."""
    return math.ceil(busy_replicas / _BUSY_REPLICAS_PER_SPARE)
