"""Waits for a job to end, from storage alone."""

import time
from collections.abc import Callable

from batchgen.results import status
from batchgen.results.summary import Summary
from batchgen.state import lease
from batchgen.state.output import Output

_LONGEST_PAUSE_S = 5.0


def wait_for_end(output: Output, show: Callable[[Summary], None]) -> Summary:
    """A run is dead once its lease has stood still for a while, by this machine's own clock."""
    if (holder := lease.latest_holder(output)) is None:
        output.require_job()
    began = moved_at = time.monotonic()
    while holder and not holder.is_over and time.monotonic() - moved_at < status.PRESUMED_DEAD_S:
        if summary := status.stored_summary(output):
            show(summary)
        time.sleep(min(_LONGEST_PAUSE_S, 0.25 + (time.monotonic() - began) / 60))
        if (latest := lease.latest_holder(output)) != holder:
            holder, moved_at = latest, time.monotonic()
    return status.read_status(output, is_known_over=True)
