"""Measures what a pass spends for the work that it does, so that its limits can be forecast."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from batchgen.errors import StorageError
from batchgen.results.summary import LimitForecast, SideProgress, Summary
from batchgen.run.forecast import Span, Standing, Workload, forecast_limits
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.documents import TaskRef
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.spending import Spending

_INTERVAL_S = 1.0
_MIN_RECENT_S = 2.0
_MAX_SAMPLES_PER_SPAN = 50


class _Sample(NamedTuple):
    at: float
    left: Workload
    spent: Spending
    working_gpu_hours: float


class LimitWatch:
    """Follows one pass, from when all the input has been read.

    It counts the records that stop being pending, and not the answers. So a row that costs nothing,
    such as an answer that a sync has kept, is expected as often as it has been seen.
    """

    def __init__(
        self, job: Job, ledger: Ledger, spent: Spending, side: SideProgress | None
    ) -> None:
        """`side` is given for one of a cascade's side passes."""
        self._job = job
        self._ledger = ledger
        self._stage = side.name if side else None
        self.forecasts: list[LimitForecast] = []

        self._began = time.monotonic()
        self._spent_at_start = spent
        self._side_at_start = side
        self._left_at_start = _records_to_answer(ledger)  # by task
        self._first: _Sample | None = None

        self._left = dict(self._left_at_start)
        self._sampled_at = self._began
        self._first_answer_at: float | None = None
        self._working_gpu_hours = 0.0
        self._recent: deque[_Sample] = deque()

        # On a thread, so that slow storage holds up no progress.
        thread = ThreadPoolExecutor(1)
        self._bytes_per_record = thread.submit(_record_sizes, job, list(ledger.pending.values()))
        thread.shutdown(wait=False)

    def is_for(self, ledger: Ledger, side: SideProgress | None) -> bool:
        """Each pass has a ledger of its own, except that a cascade's side passes share one."""
        stage = side.name if side else None
        return ledger is self._ledger and stage == self._stage

    def update(self, summary: Summary, update: StatusUpdate, spent: Spending) -> None:
        for name in update.parts:
            self._left.pop(name, None)
        now = time.monotonic()
        if now - self._sampled_at < _INTERVAL_S or not self._bytes_per_record.done():
            return
        # A replica that has yet to answer is loading its model, which it does only once.
        working = [replica for replica in update.replicas if replica.records]
        working_gpus = sum(replica.gpus for replica in working)
        self._working_gpu_hours += working_gpus * (now - self._sampled_at) / 3600
        self._sampled_at = now
        if not working:
            return
        self._note_answers(update)
        side = summary.side_progress
        latest = _Sample(now, self._workload(self._left, side), spent, self._working_gpu_hours)
        self._keep_recent(latest)
        recent = _span(self._recent[0], latest)
        if recent.seconds < _MIN_RECENT_S:
            return
        standing = Standing(
            spent=spent,
            left=latest.left,
            total_records=side.total if side else _total_records(summary),
            in_flight=sum(replica.in_flight for replica in update.replicas),
            whole=_span(self._first_sample(), latest),
            recent=recent,
            stage=self._stage,
        )
        warned = [forecast.key for forecast in self.forecasts]
        self.forecasts = forecast_limits(self._job, standing, warned)

    def _first_sample(self) -> _Sample:
        """It is made late, because the records' sizes are not known at the start."""
        if self._first is None:
            left = self._workload(self._left_at_start, self._side_at_start)
            self._first = _Sample(self._began, left, self._spent_at_start, 0)
        return self._first

    def _note_answers(self, update: StatusUpdate) -> None:
        """A dead replica's answers are in the journal, so what is left of a task never grows."""
        for name in update.unpublished.keys() & self._left.keys() & self._ledger.pending.keys():
            unanswered = _rows_to_publish(self._ledger, name) - update.unpublished[name].records
            self._left[name] = min(self._left[name], unanswered)

    def _workload(self, by_task: dict[str, int], side: SideProgress | None) -> Workload:
        sizes = self._bytes_per_record.result()
        records = sum(by_task.values())
        size = sum(count * sizes[name] for name, count in by_task.items())
        if side is None or not records:
            return Workload(records, size)
        wanted = side.total - side.done  # a side pass answers only some of its tasks' records
        return Workload(wanted, size * wanted / records)

    def _keep_recent(self, latest: _Sample) -> None:
        """Keeps samples from the later half of the time since the first answer."""
        if self._first_answer_at is None:
            self._first_answer_at = latest.at
        span_s = (latest.at - self._first_answer_at) / 2
        samples = self._recent
        if not samples or latest.at - samples[-1].at >= span_s / _MAX_SAMPLES_PER_SPAN:
            samples.append(latest)
        while len(samples) > 1 and samples[1].at <= latest.at - span_s:
            samples.popleft()


def _record_sizes(job: Job, tasks: list[TaskRef]) -> dict[str, float]:
    """Returns each task's stored bytes for one record. If storage fails, all count the same."""
    output = Output.open(job.output)
    try:
        file_sizes = {entry.url: entry.size for entry in output.storage.files(output.tasks)}
    except StorageError:
        file_sizes = {}
    sizes = {}
    for task in tasks:
        file_size = file_sizes.get(output.task_url(task))
        sizes[task.name] = file_size / task.records if file_size else 1
    return sizes


def _span(first: _Sample, last: _Sample) -> Span:
    spent = last.spent - first.spent
    gpu_hours = min(spent.gpu_hours, last.working_gpu_hours - first.working_gpu_hours)
    return Span(last.at - first.at, first.left - last.left, replace(spent, gpu_hours=gpu_hours))


def _records_to_answer(ledger: Ledger) -> dict[str, int]:
    """Leaves out the labels that a cascade has put in the tasks' journals."""
    counts = {name: _rows_to_publish(ledger, name) for name in ledger.pending}
    for name, answered in ledger.labelled_ahead():
        counts[name] -= answered.main + answered.cheap
    return counts


def _rows_to_publish(ledger: Ledger, task: str) -> int:
    """A pending task that has a part is being retried, and only for the rows that were chosen."""
    if task in ledger.parts and ledger.scope.round:
        return ledger.scope.round.tasks[task]
    return ledger.pending[task].records


def _total_records(summary: Summary) -> int:
    return summary.rounds[-1].records if summary.is_retrying else summary.records.total
