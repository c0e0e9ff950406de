"""Makes the scheduler's judgements about replicas, as plain functions over their reports."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from batchgen.scheduler.messages import Rate, Report

# Taking a live replica for dead only repeats some work.
SILENCE_S = 10.0
# A replica is slow if it is this many times worse than usual, and its requests take this long.
_SLOW_RATIO = 3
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
class Usual:
    """Holds what is to be expected of a replica in this pool."""

    latency_s: float = math.inf
    rates: dict[Rate, float] = field(default_factory=dict)


def usual_of(reports: Iterable[Report]) -> Usual:
    """Takes the better median, so that of two replicas the quicker one is the measure."""
    known = [report for report in reports if report.status.records and report.latency_s]
    if not known:
        return Usual()
    rates = {
        name: statistics.median_high(one.rates[name] for one in known if name in one.rates)
        for name in {name for one in known for name in one.rates}
    }
    return Usual(statistics.median_low(one.latency_s for one in known), rates)


def pace_of(report: Report, usual: Usual, stall_timeout_s: float) -> Pace:
    """A copy finishes sooner only on a replica that works much faster, by every measure.

    Long answers lower one rate, and long prompts or a short queue another. A stall alone may be
    one long answer, so it takes lateness as well to be stuck.
    """
    is_late = report.latency_s > max(MIN_SLOW_S, _SLOW_RATIO * usual.latency_s)
    is_slow = is_late and all(
        rate * _SLOW_RATIO < usual.rates.get(name, math.inf) for name, rate in report.rates.items()
    )
    is_stalled = report.stalled_s > stall_timeout_s
    if is_late and is_stalled:
        return Pace.STUCK
    return Pace.BEHIND if is_slow or is_stalled else Pace.KEEPING_UP


def is_proven_stuck(report: Report, stall_timeout_s: float) -> bool:
    """Judges a replica one of whose tasks another has just finished."""
    return report.status.state == "running" and report.stalled_s > min(SILENCE_S, stall_timeout_s)


def spares_wanted(busy_replicas: int) -> int:
    """Returns how many idle replicas to keep at the end of a job, in case a busy one is lost."""
    return math.ceil(busy_replicas / _BUSY_REPLICAS_PER_SPARE)
