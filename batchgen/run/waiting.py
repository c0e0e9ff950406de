"""Waits for runs to end, from storage alone."""

import time
from collections.abc import Callable, Sequence

from batchgen.results import status
from batchgen.state import lease
from batchgen.state.output import Output

# The pause between two polls grows by a second for each minute of waiting, within these bounds.
_MIN_PAUSE_S = 0.25
_MAX_PAUSE_S = 5.0


def wait_for_holders(outputs: Sequence[Output], on_poll: Callable[[list[Output]], None]) -> None:
    """Returns once none of the leases is held. Until then `on_poll` gets the outputs that are.

    The holders count as dead once their leases have not changed for a while, by this machine's
    clock.
    """
    began = time.monotonic()
    changed_at = began
    holders = [lease.latest_holder(output) for output in outputs]
    while time.monotonic() - changed_at < status.PRESUMED_DEAD_S:
        pairs = zip(outputs, holders, strict=True)
        held = [output for output, holder in pairs if holder and not holder.is_over]
        if not held:
            return
        on_poll(held)
        waited_minutes = (time.monotonic() - began) / 60
        time.sleep(min(_MAX_PAUSE_S, _MIN_PAUSE_S + waited_minutes))
        latest = [lease.latest_holder(output) for output in outputs]
        if latest != holders:
            holders = latest
            changed_at = time.monotonic()
