"""Writes a running job's summary from a thread, so that slow storage holds up no progress."""

import time
from contextlib import ExitStack

from batchgen.errors import describe
from batchgen.results.summary import Summary
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.periodic import Periodic
from batchgen.state.ledger import Ledger, save_tallies
from batchgen.state.output import Output

_MIN_INTERVAL_S = 2.0
_MAX_INTERVAL_S = 8.0
_TALLIES_INTERVAL_S = 120.0


def store_summary(output: Output, summary: Summary) -> None:
    output.storage.put(output.summary, summary.to_json().encode())


class SummaryWriter(ExitStack):
    def __init__(self, output: Output, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._output = output
        self._heartbeat = heartbeat
        self._writes = self.enter_context(Periodic(_MIN_INTERVAL_S, _MAX_INTERVAL_S))
        self._tallies_saved_at = time.monotonic()

    def write_if_due(self, summary: Summary, ledger: Ledger) -> list[str]:
        """Starts a write if one is due. Returns a warning if the one before has failed."""
        if not self._writes.is_due:
            return []
        previous_write = self._writes.latest
        now = time.monotonic()
        parts = None
        if now - self._tallies_saved_at > _TALLIES_INTERVAL_S:
            parts = dict(ledger.parts)
            self._tallies_saved_at = now

        def write() -> None:
            # A driver that wakes from a freeze must not write over its successor's summary.
            if not self._heartbeat.is_superseded():
                store_summary(self._output, summary)
                if parts:
                    save_tallies(self._output, parts)

        self._writes.start_write(write)
        error = previous_write.exception() if previous_write else None
        if error is None:
            return []
        cause = describe(error).partition("\n")[0]
        return [f"The summary could not be written, so `status` fell behind. {cause}"]
