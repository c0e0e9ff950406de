"""Makes the scheduler's judgements about replicas, as plain functions over their reports."""

import math
import statistics
from collections.abc import Iterable
from enum import Enum

from batchgen.scheduler.messages import Report

# Taking a live replica for dead only repeats some work.
SILENCE_S = 10.0
# A replica is slow if its requests take this many times the usual, and at least this long.
_SLOW_RATIO = 3
LEAST_SLOW_S = 2.0
_LEAST_REPORT_INTERVAL_S = 0.5
_MOST_REPORTS_PER_S = 125
_BUSY_REPLICAS_PER_SPARE = 4


class Pace(Enum):
    KEEPING_UP = "keeping up"
    BEHIND = "behind"  # others run its tasks too, once they have nothing else to do
    STUCK = "stuck"  # others run its tasks next


def report_interval(replicas: int) -> float:
    """Spreads reports out in a large pool, so that their number does not grow with it."""
    return max(_LEAST_REPORT_INTERVAL_S, replicas / _MOST_REPORTS_PER_S)


def usual_latency(reports: Iterable[Report]) -> float:
    """Takes the lower median, so that of two replicas the quicker one is the measure."""
    known = [report.latency_s for report in reports if report.status.records and report.latency_s]
    return statistics.median_low(known) if known else math.inf


def pace_of(report: Report, usual_latency_s: float, stall_timeout_s: float) -> Pace:
    """A stall alone may be one long answer, so it takes slowness as well to be stuck."""
    is_slow = report.latency_s > max(LEAST_SLOW_S, _SLOW_RATIO * usual_latency_s)
    is_stalled = report.stalled_s > stall_timeout_s
    if is_slow and is_stalled:
        return Pace.STUCK
    return Pace.BEHIND if is_slow or is_stalled else Pace.KEEPING_UP


def is_proven_stuck(report: Report, stall_timeout_s: float) -> bool:
    """Judges a replica one of whose tasks another has just finished."""
    return report.status.state == "running" and report.stalled_s > min(SILENCE_S, stall_timeout_s)


def spares_wanted(busy_replicas: int) -> int:
    """Returns how many idle replicas to keep at the end of a job, in case a busy one is lost."""
    return math.ceil(busy_replicas / _BUSY_REPLICAS_PER_SPARE)
