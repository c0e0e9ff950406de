"""Turns the ledger and the replicas' update into a summary."""

import itertools
import time
from collections import Counter, deque
from datetime import UTC, datetime
from typing import NamedTuple

from batchgen.errors import Failure
from batchgen.render.condition import takes_failed
from batchgen.results import cascade
from batchgen.results.status import with_counts
from batchgen.results.summary import (
    Cause,
    LimitForecast,
    Paths,
    Records,
    ReplicaStatus,
    SideProgress,
    Spent,
    Stage,
    Summary,
    state_after,
)
from batchgen.run.account import Account
from batchgen.run.bottleneck import Bottlenecks
from batchgen.run.limit_watch import LimitWatch
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.ledger import Ledger
from batchgen.state.spending import limits_reached
from batchgen.state.tally import Tally

_RATE_SPAN_S = 60
_MIN_RATE_SPAN_S = 1
_MAX_FAILED_STARTS = 5


class _Sample(NamedTuple):
    """Holds what this run's replicas had done by a moment."""

    at: float
    records: int
    tokens: int


class Progress:
    def __init__(self, job: Job, earlier: Summary, account: Account) -> None:
        self._job = job
        self._account = account
        self._takes_failed = takes_failed(job.input)
        of_this_run = {
            "name": job.name,
            "has_program": bool(job.request.program),
            "is_served": job.tenant is not None,
            "warnings": [],
            "kept_answers": 0,
            "sync": None,
            "limit_forecasts": [],
        }
        self._summary = earlier.model_copy(deep=True, update=of_this_run)
        self._began = time.monotonic()
        self._updated_at = self._began
        self._elapsed_before_s = earlier.timings.elapsed_s
        self._has_worked = False
        self._replicas: dict[str, ReplicaStatus] = {}  # all of this run's, and those that are gone
        self._failed_starts: dict[str, Failure] = {}  # by node
        self._samples: deque[_Sample] = deque()
        self._bottlenecks = Bottlenecks(job)
        self._limit_watch: LimitWatch | None = None

    def add_warnings(self, warnings: list[str]) -> None:
        self._summary.warnings = list(dict.fromkeys([*self._summary.warnings, *warnings]))

    def add_versions(self, versions: dict[str, str]) -> None:
        self._summary.versions |= versions

    def set_counts(
        self,
        *,
        skipped_files: int | None = None,
        repeated_ids: int | None = None,
        by_earlier_code: int | None = None,
        kept_answers: int | None = None,
    ) -> None:
        """Takes the counts that the ledger does not have."""
        if kept_answers is not None:
            self._summary.kept_answers = kept_answers
        if skipped_files is not None:
            self._summary.skipped_files = skipped_files
        if repeated_ids is not None:
            self._summary.records.repeated_ids = repeated_ids
        if by_earlier_code is not None:
            self._summary.records.by_earlier_code = by_earlier_code

    def running(self, ledger: Ledger, update: StatusUpdate, stage: Stage | None = None) -> Summary:
        now = time.monotonic()
        self._note_update(ledger, update, now)
        # A task that has a part already is being retried, and the ledger has counted its rows.
        new_rows = _labelled_by_cascade(ledger, update)
        retried_rows = 0
        for name, tally in update.unpublished.items():
            if name not in ledger.parts:
                new_rows.add(tally)
            elif name in ledger.pending:
                retried_rows += tally.records
        summary = self._while_running(ledger, update, new_rows)
        summary.bottleneck = self._bottlenecks.recent()
        if summary.ordering:
            summary.ordering.stage = stage
        if summary.rounds:
            summary.rounds[-1].pending = max(0, summary.rounds[-1].pending - retried_rows)
        self._set_recent_rates(summary, now)
        summary.limit_forecasts = self._forecast_limits(ledger, update, summary)
        return summary

    def running_aside(self, ledger: Ledger, update: StatusUpdate, stage: SideProgress) -> Summary:
        """A side pass's answers are not rows yet, and say nothing of the job's pace."""
        self._has_worked = True
        self._updated_at = time.monotonic()
        self._failed_starts |= dict(update.failed_starts)
        summary = self._while_running(ledger, update, Tally())
        assert summary.cascade
        summary.cascade.stage = stage
        summary.timings.records_per_s = None
        summary.timings.tokens_per_s = None
        summary.limit_forecasts = self._forecast_limits(ledger, update, summary)
        return summary

    def _while_running(self, ledger: Ledger, update: StatusUpdate, new_rows: Tally) -> Summary:
        self.add_warnings(sorted(update.warnings))
        error = update.failure.message if update.failure else None
        summary = self._current(ledger, new_rows, error)
        summary.state = "running"
        summary.exit_code = None
        summary.error = None
        summary.replicas = update.replicas
        summary.activity = _activity(update)
        summary.trouble = _trouble(update.replicas)
        summary.timings.finished_at = None
        return summary

    def ended(
        self,
        ledger: Ledger,
        exit_code: int,
        error: str | None = None,
        failures: Tally | None = None,
    ) -> Summary:
        """`failures` stopped the job, and are in no part yet."""
        summary = self._current(ledger, failures or Tally(), error)
        summary.state = state_after(exit_code)
        summary.exit_code = exit_code
        summary.error = error
        summary.activity = None
        summary.replicas = []
        timings = summary.timings
        if summary.state == "interrupted":
            timings.finished_at = None
            summary.limit_forecasts = self._forecasts_come_true()
            if summary.spent.failed_records:
                summary.bottleneck = None  # speed is not what such a job lacks
        elif self._has_worked or not timings.finished_at:
            timings.finished_at = timings.updated_at
        if self._has_worked and timings.first_request_at and timings.last_answer_at:
            span = timings.last_answer_at - timings.first_request_at
            span_s = max(0.001, span.total_seconds())
            timings.records_per_s = self._records_done() / span_s
            timings.tokens_per_s = self._tokens_done() / span_s
        return summary

    def _forecast_limits(
        self, ledger: Ledger, update: StatusUpdate, summary: Summary
    ) -> list[LimitForecast]:
        if not (self._job.limits.is_set and ledger.preparation.is_done and ledger.pending):
            return []
        spent = self._account.total
        side = summary.side_progress
        if self._limit_watch is None or not self._limit_watch.is_for(ledger, side):
            self._limit_watch = LimitWatch(self._job, ledger, spent, side)
        self._limit_watch.update(summary, update, spent)
        return self._limit_watch.forecasts

    def _forecasts_come_true(self) -> list[LimitForecast]:
        """They say how far to raise the limits that have stopped the job."""
        if self._limit_watch is None:
            return []
        reached = limits_reached(self._job, self._account.total)
        return [
            forecast.model_copy(update={"time_left_s": 0})
            for forecast in self._limit_watch.forecasts
            if forecast.key in reached
        ]

    def _note_update(self, ledger: Ledger, update: StatusUpdate, now: float) -> None:
        self._has_worked = True
        span_s = now - self._updated_at
        self._updated_at = now
        self._bottlenecks.add(update.replicas, span_s, _task_wait_cause(ledger, update))
        self._failed_starts |= dict(update.failed_starts)
        self._replicas |= {replica.id: replica for replica in update.replicas}
        restarts_in_replicas = sum(replica.restarts for replica in self._replicas.values())
        self._summary.engine_restarts = update.restarts + restarts_in_replicas

    def _current(self, ledger: Ledger, unpublished: Tally, error: str | None) -> Summary:
        """Returns a new summary, with what a running job and an ended one have in common."""
        summary = with_counts(self._summary.model_copy(deep=True), ledger, unpublished)
        summary.timings.updated_at = datetime.now(UTC)
        summary.timings.time_left_s = None
        summary.trouble = None
        if self._has_worked:
            self._set_figures_of_run(summary)
        spent = self._account.total
        summary.spent = Spent.model_validate(spent, from_attributes=True)
        summary.gpu_hours = spent.gpu_hours
        summary.cost = spent.cost(self._job)
        if ledger.cascade and summary.cascade and self._job.engine.price_per_million_tokens:
            saving = cascade.saved(ledger.cascade) - spent.cheap_part
            summary.cascade.saved_cost = saving.cost(self._job)
        summary.engines = self._account.engines()
        summary.warnings += self._start_warnings(error)
        summary.warnings += self._input_warnings(summary.records, ledger)
        return summary

    def _set_figures_of_run(self, summary: Summary) -> None:
        """A run with nothing to do does not call this, and so leaves the earlier run's figures."""
        replicas = self._replicas.values()
        timings = summary.timings
        timings.elapsed_s = round(self._elapsed_before_s + time.monotonic() - self._began, 1)
        firsts = [replica.first_request_at for replica in replicas if replica.first_request_at]
        lasts = [replica.last_answer_at for replica in replicas if replica.last_answer_at]
        timings.first_request_at = datetime.fromtimestamp(min(firsts), UTC) if firsts else None
        timings.last_answer_at = datetime.fromtimestamp(max(lasts), UTC) if lasts else None
        summary.bottleneck = self._bottlenecks.whole()
        summary.paths = self._paths()
        summary.recomputed_tokens = sum(replica.recomputed_tokens for replica in replicas)

    def _start_warnings(self, error: str | None) -> list[str]:
        """Leaves out the failed start that is the job's own `error`."""
        warnings = []
        for node, failure in itertools.islice(self._failed_starts.items(), _MAX_FAILED_STARTS):
            if failure.message != error:
                cause = failure.message.partition("\nTraceback")[0]
                warnings.append(f"A replica on {node or 'a node'} did not start. {cause}")
        return warnings

    def _input_warnings(self, records: Records, ledger: Ledger) -> list[str]:
        warnings = []
        if records.failed_upstream and not self._takes_failed:
            warnings.append(
                f"{records.failed_upstream:,} rows of the earlier job are not ok, and were left "
                "out. After a retry of that job, submitting this one again runs them."
            )
        if records.cut_upstream:
            warnings.append(
                f"{records.cut_upstream:,} answers of the earlier job were cut short, and were "
                "left out. Retry that job with --truncated, or set input.allow_cut: true."
            )
        if count := ledger.other_models:
            warnings.append(
                f"{count:,} records name another model; {self._job.model.name} was used instead."
            )
        return warnings

    def _paths(self) -> Paths | None:
        if not self._job.engine.traits.has_direct_path:
            return None
        replicas = self._replicas.values()
        return Paths(
            direct=sum(replica.direct for replica in replicas),
            serving=sum(replica.served for replica in replicas),
        )

    def _records_done(self) -> int:
        return sum(replica.records for replica in self._replicas.values())

    def _tokens_done(self) -> int:
        replicas = self._replicas.values()
        return sum(replica.prompt_tokens + replica.completion_tokens for replica in replicas)

    def _set_recent_rates(self, summary: Summary, now: float) -> None:
        """Sets the rates over about the last minute, and the time left at that pace."""
        timings = summary.timings
        timings.records_per_s = None
        timings.tokens_per_s = None
        if not any(replica.first_request_at for replica in self._replicas.values()):
            return
        latest = _Sample(now, self._records_done(), self._tokens_done())
        self._samples.append(latest)
        while now - self._samples[0].at > _RATE_SPAN_S and len(self._samples) > 2:
            self._samples.popleft()
        earliest = self._samples[0]
        span_s = now - earliest.at
        if span_s <= _MIN_RATE_SPAN_S or latest.records == earliest.records:
            return
        timings.records_per_s = (latest.records - earliest.records) / span_s
        timings.tokens_per_s = (latest.tokens - earliest.tokens) / span_s
        if summary.input_fully_read:
            to_retry = summary.rounds[-1].pending if summary.rounds else 0
            records_left = summary.records.pending + to_retry
            timings.time_left_s = round(records_left / timings.records_per_s)


def _labelled_by_cascade(ledger: Ledger, update: StatusUpdate) -> Tally:
    """Counts the answers that wait in journals. A replica reports those of its open tasks."""
    rows = Tally()
    for name, answered in ledger.labelled_ahead():
        rows.cheap += answered.cheap
        if name not in update.unpublished:
            rows.ok += answered.main + answered.cheap
    return rows


def _task_wait_cause(ledger: Ledger, update: StatusUpdate) -> Cause:
    """Says why a replica that waits for a task has none."""
    if len(ledger.pending) > len(update.unpublished) + len(update.replicas):
        return "host_cpu"  # tasks are ready, and are handed out too slowly
    if ledger.preparation.is_done:
        return "engine"  # the last records are in another replica's engine
    return "reading"


def _trouble(replicas: list[ReplicaStatus]) -> str | None:
    return next((replica.trouble for replica in replicas if replica.trouble), None)


def _activity(update: StatusUpdate) -> str:
    states = Counter(replica.state for replica in update.replicas)
    if not states:
        return update.waiting_for or "starting replicas"
    if len(states) == 1:
        return next(iter(states))
    return "; ".join(f"{count} {state}" for state, count in states.most_common())
