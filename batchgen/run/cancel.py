"""Stops a run from anywhere, through storage."""

import time

from batchgen.errors import BatchgenError
from batchgen.state import lease
from batchgen.state.output import Output

_PATIENCE_S = 90


def cancel_run(output: Output) -> bool:
    """Returns once the run has ended; False if there was none."""
    holder = lease.latest_holder(output)
    if holder is None or holder.is_over:
        return False
    lease.request_cancel(output, holder.number)
    deadline = time.monotonic() + _PATIENCE_S
    while (alive := lease.watch(output, holder)) and alive.number == holder.number:
        if time.monotonic() > deadline:
            raise BatchgenError(f"Process {holder.pid} on {holder.host} has not stopped yet.")
        holder = alive
    return True
