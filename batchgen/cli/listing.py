"""Words the jobs that `batchgen list` has found, as a table."""

import math
import os
import time

from batchgen.cli.text import money, one_line, plain, table
from batchgen.results.summary import Summary

_HEADINGS = ["output", "name", "state", "progress", "not ok", "cost", "age", "updated"]
_SECONDS_IN = {"d": 86_400, "h": 3_600, "min": 60}


def listing_text(jobs: list[Summary], root: str, typed_root: str) -> str:
    """Each output begins with the folder as it was typed, so that it can be given to `status`."""
    if not jobs:
        return plain(one_line(f"There is no job at or under {root}."))
    rows = [_HEADINGS]
    for job in jobs:
        below_root = job.output.removeprefix(root).removeprefix("/")
        output = os.path.join(typed_root, below_root) if below_root else typed_root
        rows.append(_row(job, output))
    return "\n".join(table(rows, str.ljust))


def _row(job: Summary, output: str) -> list[str]:
    now = time.time()
    return [
        output,
        job.name,
        _state(job),
        _progress(job),
        f"{job.records.invalid + job.records.failed:,}",
        "-" if job.cost is None else money(job.cost),
        _age(now - job.timings.started_at.timestamp()),
        f"{_age(now - job.timings.updated_at.timestamp())} ago",
    ]


def _state(job: Summary) -> str:
    state = job.state.replace("_", " ")
    if not job.limit_forecasts:
        return state
    key = job.limit_forecasts[0].key
    return f"{state}, will reach {key}" if job.state == "running" else f"{state} at {key}"


def _progress(job: Summary) -> str:
    total = job.records.total
    done = total - job.records.pending
    if not job.input_fully_read:
        return f"{done:,}/{total:,}+"
    progress = f"{done:,}/{total:,}"
    if job.is_retrying:
        return f"{progress}, {job.rounds[-1].pending:,} to retry"
    if done < total:
        return f"{progress} ({math.floor(100 * done / total)}%)"
    return progress


def _age(seconds: float) -> str:
    """Uses the largest unit that fits twice. Another machine's clock may be ahead of this one."""
    for unit, unit_s in _SECONDS_IN.items():
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:,.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
