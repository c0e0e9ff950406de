"""Writes a running job's summary from a thread, so that slow storage holds up no progress."""

import time
from contextlib import ExitStack

from batchgen.errors import describe
from batchgen.results.summary import Summary
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.periodic import Periodic
from batchgen.state.ledger import Ledger, save_tallies
from batchgen.state.output import Output

SHORTEST_INTERVAL_S = 2.0
_LONGEST_INTERVAL_S = 8.0
_TALLIES_INTERVAL_S = 120.0


def store_summary(output: Output, summary: Summary) -> None:
    output.storage.put(output.summary, summary.to_json().encode())


class SummaryWriter(ExitStack):
    def __init__(self, output: Output, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._output, self._heartbeat = output, heartbeat
        self._writes = self.enter_context(Periodic(SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S))
        self._cached_at = time.monotonic()

    def offer(self, summary: Summary, ledger: Ledger) -> list[str]:
        """Starts a write if one is due. Returns a warning if the one before has failed."""
        now, last = time.monotonic(), self._writes.latest
        if not self._writes.is_due:
            return []
        parts = None
        if now - self._cached_at > _TALLIES_INTERVAL_S:
            parts, self._cached_at = dict(ledger.parts), now

        def write() -> None:
            # A driver that wakes from a freeze must not write over its successor's summary.
            if not self._heartbeat.is_superseded():
                store_summary(self._output, summary)
                if parts:
                    save_tallies(self._output, parts)

        self._writes.take_turn(write)
        if error := last and last.exception():
            cause = describe(error).partition("\n")[0]
            return [f"The summary could not be written, so `status` fell behind. {cause}"]
        return []
