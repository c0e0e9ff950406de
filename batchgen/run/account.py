"""Keeps a run's spending in storage, so that the job's total outlives any kill."""

import itertools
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

_MIN_INTERVAL_S = 1.0
_MAX_INTERVAL_S = 120.0
_MAX_INTERVAL_WITH_LIMITS_S = 2.0
# The replicas' reports are about this old when the driver sees them.
_REPORT_AGE_S = 0.5


class Account:
    def __init__(self, job: Job, output: Output, run: int, rows: Tally, gpu_hours: float) -> None:
        """The `rows` and the summary's `gpu_hours` show what was spent and never recorded."""
        self._output = output
        self._run = run
        self._url = f"{output.runs}/{run:08}.json"
        self._has_answered = False
        self.engine: EngineIdentity | None = None  # this run's, once it is known to be needed

        by_drivers = _read_by_run(output, output.runs, RunRecord)
        by_replicas = _read_by_run(output, output.spent, Spending)
        self.records = list(itertools.chain.from_iterable(by_drivers.values()))
        self._recorded_earlier = _recorded_total(by_drivers, by_replicas)
        self.total = self._recorded_earlier + _unrecorded(self._recorded_earlier, rows, gpu_hours)
        self._written = self.total

        max_interval_s = _MAX_INTERVAL_WITH_LIMITS_S if job.limits.is_set else _MAX_INTERVAL_S
        self._writes = Periodic(_MIN_INTERVAL_S, max_interval_s)

    def engines(self) -> list[dict[str, str]]:
        """Returns the engines that have answered, in the order in which they first did."""
        engines = [record.engine for record in self.records if record.engine]
        if self.engine and self._has_answered:
            engines.append(self.engine.shown)
        distinct = []
        for engine in engines:
            if engine not in distinct:
                distinct.append(engine)
        return distinct

    def update(self, total: Spending, in_flight: Spending, has_answered: bool) -> None:
        """Starts a write if one is due. It includes what a kill before the next would hide."""
        is_first_answer = has_answered and not self._has_answered
        self.total = total
        self._has_answered |= has_answered
        if not (is_first_answer or self._writes.is_due):
            return
        recent = total - self._written
        if recent != Spending() or in_flight.tokens or is_first_answer:
            estimate = total + in_flight + self._hidden_by_a_kill(recent)
            # If the write fails, so do the lease and the journal, and those end the run.
            self._writes.start_write(partial(self._write, estimate))
        else:
            self._writes.skip_write()
        self._written = total

    def close(self, total: Spending | None) -> None:
        """Stores the total once the replicas have stopped. Without one, the estimate stays."""
        if total is None:
            return
        self.total = total
        self._written = total
        with suppress(StorageError):
            self._writes.submit(self._write, total).result()

    def _hidden_by_a_kill(self, recent: Spending) -> Spending:
        """Estimates it from the `recent` pace. On average a kill comes midway between writes."""
        interval_s = self._writes.interval_s
        hidden_s = interval_s / 2 + _REPORT_AGE_S
        share = hidden_s / max(interval_s, self._writes.waited_s)
        tokens = Spending.estimate(
            round(recent.prompt_tokens * share), round(recent.completion_tokens * share)
        )
        hidden = tokens + Spending(gpu_hours=recent.gpu_hours * share)
        is_by_cheap_model = recent.cheap_tokens or recent.cheap_gpu_hours
        return hidden.by_cheap_model() if is_by_cheap_model else hidden

    def _write(self, total: Spending) -> None:
        if lease.standing(self._output, self._run) is lease.Standing.SUPERSEDED:
            return  # the newer run has counted this one's rows, which would be charged twice
        spent = total - self._recorded_earlier
        if self.engine and self._has_answered:
            record = RunRecord(spent, self.engine.shown, self.engine.digests)
        else:
            record = RunRecord(spent, None, None)
        self._output.storage.put(self._url, msgspec.json.encode(record))


def _read_by_run(output: Output, folder: str, kind: type[Document]) -> dict[str, list[Document]]:
    """Returns a folder's documents by the number of their run, with which their names begin."""
    entries = output.storage.files(folder)
    documents = in_parallel(lambda entry: output.read(entry.url, kind), entries)
    by_run: dict[str, list[Document]] = {}
    for entry, document in zip(entries, documents, strict=True):
        name = entry.url.rpartition("/")[2]
        run = name.partition(".")[0]
        if document:
            by_run.setdefault(run, []).append(document)
    return by_run


def _recorded_total(
    by_drivers: dict[str, list[RunRecord]], by_replicas: dict[str, list[Spending]]
) -> Spending:
    """A killed driver may not have heard of all that its replicas had stored."""
    total = Spending()
    for run in by_drivers.keys() | by_replicas.keys():
        by_driver = sum((record.spent for record in by_drivers.get(run, ())), Spending())
        by_its_replicas = sum(by_replicas.get(run, ()), Spending())
        total += by_driver.at_least(by_its_replicas)
    return total


def _unrecorded(recorded: Spending, rows: Tally, gpu_hours: float) -> Spending:
    return Spending(
        prompt_tokens=max(0, rows.prompt_tokens - recorded.prompt_tokens),
        completion_tokens=max(0, rows.completion_tokens - recorded.completion_tokens),
        failed_records=max(0, rows.failed + rows.refused - recorded.failed_records),
        gpu_hours=max(0, gpu_hours - recorded.gpu_hours),
    )
