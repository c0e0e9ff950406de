"""Writes a running job's summary from a thread, so that slow storage holds up no progress."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from batchgen.errors import describe
from batchgen.results.summary import Summary
from batchgen.run.heartbeat import Heartbeat
from batchgen.state.ledger import Ledger, save_tallies
from batchgen.state.output import Output

# A young run is watched closely. A long one must not fill a versioned bucket with summaries.
SHORTEST_INTERVAL_S = 2.0
_LONGEST_INTERVAL_S = 8.0
_TALLIES_INTERVAL_S = 120.0


def store_summary(output: Output, summary: Summary) -> None:
    output.storage.put(output.summary, summary.to_json().encode())


def interval_after(elapsed_s: float) -> float:
    return min(_LONGEST_INTERVAL_S, max(SHORTEST_INTERVAL_S, elapsed_s / 10))


class SummaryWriter(ExitStack):
    def __init__(self, output: Output, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._output, self._heartbeat = output, heartbeat
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] | None = None
        self._began = self._written_at = self._cached_at = time.monotonic()

    def offer(self, summary: Summary, ledger: Ledger) -> list[str]:
        """Starts a write if one is due. Returns a warning if the one before has failed."""
        now, last = time.monotonic(), self._writing
        if now - self._written_at < interval_after(now - self._began) or (last and not last.done()):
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

        self._writing, self._written_at = self._thread.submit(write), now
        if error := last and last.exception():
            cause = describe(error).partition("\n")[0]
            return [f"The summary could not be written, so `status` fell behind. {cause}"]
        return []
