"""Turns the ledger and the replicas' update into a summary."""

import time
from collections import Counter, deque
from datetime import UTC, datetime

from batchgen.errors import Failure
from batchgen.render.condition import takes_failed
from batchgen.results.status import with_counts
from batchgen.results.summary import Cause, Paths, ReplicaStatus, Spent, Stage, Summary
from batchgen.run.account import Account
from batchgen.run.bottleneck import Bottlenecks
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.ledger import Ledger
from batchgen.state.tally import Tally

_RATE_SPAN_S = 60
_MAX_FAILED_STARTS = 5


class Progress:
    def __init__(self, job: Job, earlier: Summary, account: Account) -> None:
        self._job, self._account = job, account
        self._summary = earlier.model_copy(deep=True, update={"name": job.name, "warnings": []})
        self._summary.kept_answers = 0
        self._began = self._ticked = time.monotonic()
        self._elapsed_before = earlier.timings.elapsed_s
        self._seen: dict[str, ReplicaStatus] = {}  # every replica of this run, gone ones too
        self._samples: deque[tuple[float, int, int]] = deque()
        self._bottlenecks = Bottlenecks(job)
        self._worked = False
        self._takes_failed = takes_failed(job.input)
        self._failed_starts: dict[str, Failure] = {}

    def learn(self, warnings: list[str], versions: dict[str, str] | None = None) -> None:
        self._summary.warnings = list(dict.fromkeys([*self._summary.warnings, *warnings]))
        self._summary.versions |= versions or {}

    def count(
        self,
        *,
        skipped_files: int | None = None,
        repeated_ids: int | None = None,
        kept_answers: int | None = None,
    ) -> None:
        """Takes the counts that the ledger does not have."""
        if kept_answers is not None:
            self._summary.kept_answers = kept_answers
        if skipped_files is not None:
            self._summary.skipped_files = skipped_files
        if repeated_ids is not None:
            self._summary.records.repeated_ids = repeated_ids

    def running(self, ledger: Ledger, update: StatusUpdate, stage: Stage | None = None) -> Summary:
        now = time.monotonic()
        self._worked = True
        self._bottlenecks.add(update.replicas, now - self._ticked, _wait_for_task(ledger, update))
        self._ticked = now
        self._failed_starts |= dict(update.failed_starts)
        self._seen |= {replica.id: replica for replica in update.replicas}
        self._summary.engine_restarts = update.restarts + sum(
            r.restarts for r in self._seen.values()
        )
        fresh = Tally.sum(t for name, t in update.unpublished.items() if name not in ledger.parts)
        again = Tally.sum(
            t
            for name, t in update.unpublished.items()
            if name in ledger.parts and name in ledger.pending
        )
        summary = self._current(ledger, fresh, update.failure.message if update.failure else None)
        summary.state, summary.exit_code, summary.error = "running", None, None
        summary.replicas, summary.activity = update.replicas, _activity(update)
        summary.bottleneck = self._bottlenecks.recent()
        summary.trouble = next((one.trouble for one in update.replicas if one.trouble), None)
        if summary.ordering:
            summary.ordering.stage = stage
        left = summary.records.pending
        if summary.rounds:
            summary.rounds[-1].pending = max(0, summary.rounds[-1].pending - again.records)
            left += summary.rounds[-1].pending
        timings = summary.timings
        timings.finished_at = None
        timings.records_per_s, timings.tokens_per_s = self._recent_rates(now)
        if timings.records_per_s and summary.input_fully_read:
            timings.time_left_s = round(left / timings.records_per_s)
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
        if exit_code not in (0, 3) and summary.spent.failed_records:
            summary.bottleneck = None  # speed is not what such a job lacks
        summary.exit_code, summary.error, summary.activity, summary.replicas = (
            exit_code,
            error,
            None,
            [],
        )
        timings = summary.timings
        if exit_code in (0, 3):
            summary.state = "succeeded" if exit_code == 0 else "completed_with_errors"
            if self._worked or not timings.finished_at:
                timings.finished_at = timings.updated_at
        else:
            summary.state, timings.finished_at = "interrupted", None
        if self._worked and timings.first_request_at and timings.last_answer_at:
            span = max(0.001, (timings.last_answer_at - timings.first_request_at).total_seconds())
            timings.records_per_s, timings.tokens_per_s = (n / span for n in self._done())
        return summary

    def _current(self, ledger: Ledger, unpublished: Tally, error: str | None = None) -> Summary:
        summary = with_counts(self._summary.model_copy(deep=True), ledger, unpublished)
        timings = summary.timings
        timings.updated_at, timings.time_left_s, summary.trouble = datetime.now(UTC), None, None
        if self._worked:
            timings.elapsed_s = round(self._elapsed_before + time.monotonic() - self._began, 1)
            firsts = [r.first_request_at for r in self._seen.values() if r.first_request_at]
            lasts = [r.last_answer_at for r in self._seen.values() if r.last_answer_at]
            timings.first_request_at = datetime.fromtimestamp(min(firsts), UTC) if firsts else None
            timings.last_answer_at = datetime.fromtimestamp(max(lasts), UTC) if lasts else None
            summary.bottleneck = self._bottlenecks.whole()
            summary.paths = self._paths()
            summary.recomputed_tokens = sum(r.recomputed_tokens for r in self._seen.values())
        spent = self._account.total
        summary.spent = Spent.model_validate(spent, from_attributes=True)
        summary.gpu_hours, summary.cost = spent.gpu_hours, spent.cost(self._job.engine)
        summary.engines = self._account.engines()
        for node, failure in list(self._failed_starts.items())[:_MAX_FAILED_STARTS]:
            if failure.message != error:
                cause = failure.message.partition("\nTraceback")[0]
                summary.warnings.append(f"A replica on {node or 'a node'} did not start. {cause}")
        if (left_out := summary.records.failed_upstream) and not self._takes_failed:
            summary.warnings.append(
                f"{left_out:,} rows of the earlier job are not ok, and were left out. "
                "After a retry of that job, submitting this one again runs them."
            )
        if cut := summary.records.cut_upstream:
            summary.warnings.append(
                f"{cut:,} answers of the earlier job were cut short, and were left out. "
                "Retry that job with --truncated, or set input.allow_cut: true."
            )
        if others := ledger.other_models:
            summary.warnings.append(
                f"{others:,} records name another model; {self._job.model.name} was used instead."
            )
        return summary

    def _paths(self) -> Paths | None:
        if not self._job.engine.traits.has_direct_path:
            return None
        replicas = self._seen.values()
        return Paths(
            direct=sum(r.direct for r in replicas), serving=sum(r.served for r in replicas)
        )

    def _done(self) -> tuple[int, int]:
        tokens = sum(r.prompt_tokens + r.completion_tokens for r in self._seen.values())
        return sum(replica.records for replica in self._seen.values()), tokens

    def _recent_rates(self, now: float) -> tuple[float | None, float | None]:
        if not any(replica.first_request_at for replica in self._seen.values()):
            return None, None
        self._samples.append((now, *self._done()))
        while now - self._samples[0][0] > _RATE_SPAN_S and len(self._samples) > 2:
            self._samples.popleft()
        span, records, tokens = (
            b - a for a, b in zip(self._samples[0], self._samples[-1], strict=True)
        )
        return (records / span, tokens / span) if span > 1 and records else (None, None)


def _wait_for_task(ledger: Ledger, update: StatusUpdate) -> Cause:
    """Says why a replica that waits for a task has none."""
    if len(ledger.pending) > len(update.unpublished) + len(update.replicas):
        return "host_cpu"  # tasks are ready, and are handed out too slowly
    return "engine" if ledger.preparation.is_done else "reading"  # an engine has the last records


def _activity(update: StatusUpdate) -> str:
    states = Counter(replica.state for replica in update.replicas)
    if not states:
        return update.waiting_for or "starting replicas"
    if len(states) == 1:
        return next(iter(states))
    return "; ".join(f"{count} {state}" for state, count in states.most_common())
