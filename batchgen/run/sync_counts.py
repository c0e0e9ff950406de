"""Counts the records that a run with `--sync-input` keeps, runs and drops."""

from batchgen.results.summary import Sync
from batchgen.state.ledger import Ledger


class SyncCounter:
    """Compares the job's parts before and after the run. It is right only if none was pending."""

    def __init__(self, ledger: Ledger) -> None:
        self._old_parts = set(ledger.parts)
        self._old_rows = ledger.tally.records
        self._old_rounds = len(ledger.rounds)
        self.moved_answers = 0  # from rows that this run drops, to new records
        self.restored_answers = 0  # from rows that an earlier run dropped

    def counts(self, ledger: Ledger) -> Sync:
        old_parts = [part for name, part in ledger.parts.items() if name in self._old_parts]
        rows_in_place = sum(part.tally.records for part in old_parts)
        retried = 0  # with `--retry-failed`
        for round_ in ledger.rounds[self._old_rounds :]:
            retried += sum(rows for name, rows in round_.tasks.items() if name in self._old_parts)
        kept = rows_in_place - retried + self.moved_answers + self.restored_answers
        return Sync(
            kept=kept,
            run=ledger.tally.records - kept,
            dropped=self._old_rows - rows_in_place - self.moved_answers,
        )
