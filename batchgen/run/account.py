"""Keeps a run's spending in storage, so that the job's total outlives any kill."""

from contextlib import suppress
from functools import partial

import msgspec

from batchgen.errors import StorageError
from batchgen.run.engine_identity import EngineIdentity
from batchgen.run.periodic import Periodic
from batchgen.spec.job import Job
from batchgen.state import lease
from batchgen.state.documents import RunRecord
from batchgen.state.output import Document, Output
from batchgen.state.spending import Spending
from batchgen.state.tally import Tally
from batchgen.storage.base import in_parallel

SHORTEST_INTERVAL_S = 1.0
LONGEST_INTERVAL_S = 120.0
_LONGEST_INTERVAL_WITH_LIMITS_S = 2.0
# The replicas' reports are about this old when the driver sees them.
_REPORT_AGE_S = 0.5


class Account:
    def __init__(self, job: Job, output: Output, run: int, rows: Tally, gpu_hours: float) -> None:
        """The `rows` and the summary's `gpu_hours` show what was spent and never recorded."""
        self._output, self._url = output, f"{output.runs}/{run:08}.json"
        self._run, self._has_answered = run, False
        by_run = _read_by_run(output, output.runs, RunRecord)
        self.records = [record for found in by_run.values() for record in found]
        self.engine: EngineIdentity | None = None  # this run's, once it is known to be needed
        self._earlier = earlier = _spent(by_run, _read_by_run(output, output.spent, Spending))
        self.total = earlier + Spending(
            max(0, rows.prompt_tokens - earlier.prompt_tokens),
            max(0, rows.completion_tokens - earlier.completion_tokens),
            failed_records=max(0, rows.failed + rows.refused - earlier.failed_records),
            gpu_hours=max(0, gpu_hours - earlier.gpu_hours),
        )
        longest_s = _LONGEST_INTERVAL_WITH_LIMITS_S if job.limits.is_set else LONGEST_INTERVAL_S
        self._writes = Periodic(SHORTEST_INTERVAL_S, longest_s)
        self._written = self.total

    def engines(self) -> list[dict[str, str]]:
        """Returns the engines that have answered, in the order in which they first did."""
        used = [record.engine for record in self.records if record.engine]
        used += [self.engine.shown] if self.engine and self._has_answered else []
        return [engine for at, engine in enumerate(used) if engine not in used[:at]]

    def update(self, total: Spending, in_flight: Spending, has_answered: bool) -> None:
        """Starts a write if one is due. It includes what a kill before the next would hide."""
        writes, is_first_answer = self._writes, has_answered > self._has_answered
        self.total = total
        self._has_answered |= has_answered
        if not (is_first_answer or writes.is_due):
            return
        recent = total - self._written
        share = (writes.interval_s / 2 + _REPORT_AGE_S) / max(writes.interval_s, writes.waited_s)
        unseen = Spending.estimate(
            round(recent.prompt_tokens * share), round(recent.completion_tokens * share)
        ) + Spending(gpu_hours=recent.gpu_hours * share)
        has_news = recent != Spending() or in_flight.tokens or is_first_answer
        # If it fails, so do the lease and the journal, and those end the run.
        writes.take_turn(partial(self._write, total + in_flight + unseen) if has_news else None)
        self._written = total

    def close(self, total: Spending | None) -> None:
        """Stores the total once the replicas have stopped. Without one, the estimate stays."""
        if total is not None:
            self.total = self._written = total
            with suppress(StorageError):
                self._writes.submit(self._write, total).result()

    def _write(self, total: Spending) -> None:
        """A run that has taken over has counted this one's rows, which would be charged twice."""
        if lease.standing(self._output, self._run) is not lease.Standing.SUPERSEDED:
            engine = self.engine if self._has_answered else None
            identity = (engine.shown, engine.digests) if engine else (None, None)
            record = RunRecord(total - self._earlier, *identity)
            self._output.storage.put(self._url, msgspec.json.encode(record))


def _read_by_run(output: Output, folder: str, kind: type[Document]) -> dict[str, list[Document]]:
    entries = output.storage.files(folder)
    documents = in_parallel(lambda entry: output.read(entry.url, kind), entries)
    found: dict[str, list[Document]] = {}
    for entry, document in zip(entries, documents, strict=True):
        run = entry.url.rpartition("/")[2].partition(".")[0]
        found.setdefault(run, []).extend(filter(None, [document]))
    return found


def _spent(drivers: dict[str, list[RunRecord]], replicas: dict[str, list[Spending]]) -> Spending:
    """A killed driver may not have heard of all that its replicas had stored."""
    total = Spending()
    for run in drivers.keys() | replicas.keys():
        heard = sum((record.spent for record in drivers.get(run, ())), Spending())
        total += heard.at_least(sum(replicas.get(run, ()), Spending()))
    return total
