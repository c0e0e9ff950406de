"""Stops a run from anywhere, through storage."""

import time

from batchgen.errors import BatchgenError
from batchgen.state import lease
from batchgen.state.output import Output

_TIMEOUT_S = 90


def cancel_run(output: Output) -> bool:
    """Returns True once the run has ended, or False at once if none was running."""
    holder = lease.latest_holder(output)
    if holder is None or holder.is_over:
        return False
    lease.request_cancel(output, holder.number)
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        live_holder = lease.watch(output, holder)
        if not live_holder or live_holder.number != holder.number:
            return True
        if time.monotonic() > deadline:
            raise BatchgenError(f"Process {holder.pid} on {holder.host} has not stopped yet.")
        holder = live_holder
