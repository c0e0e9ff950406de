"""Waits for runs to end, from storage alone."""

import time
from collections.abc import Callable, Sequence

from batchgen.results import status
from batchgen.state import lease
from batchgen.state.output import Output

_LONGEST_PAUSE_S = 5.0


def wait_for_holders(outputs: Sequence[Output], look: Callable[[list[Output]], None]) -> None:
    """Returns once none of the leases is held. Until then `look` gets the outputs that are.

    The holders are dead once their leases have stood still for a while, by this machine's clock.
    """
    began = moved_at = time.monotonic()
    holders = [lease.latest_holder(output) for output in outputs]
    while time.monotonic() - moved_at < status.PRESUMED_DEAD_S:
        pairs = zip(outputs, holders, strict=True)
        if not (held := [output for output, holder in pairs if holder and not holder.is_over]):
            return
        look(held)
        time.sleep(min(_LONGEST_PAUSE_S, 0.25 + (time.monotonic() - began) / 60))
        if (latest := [lease.latest_holder(output) for output in outputs]) != holders:
            holders, moved_at = latest, time.monotonic()
