"""Runs a job once: it checks, takes the lease, lists the input, works and concludes."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batchgen import signals
from batchgen.cascade.audit import find_members, new_audit, unaudited_tasks
from batchgen.cascade.labelling import save_sample_answers
from batchgen.errors import (
    BatchgenError,
    Failure,
    LimitError,
    OutputBusyError,
    UnreadableFileError,
    UsageError,
    listed,
)
from batchgen.prepare.arrangement import arranged
from batchgen.prepare.snapshots import next_update, refuse_changes
from batchgen.programs.link import check_program
from batchgen.replica.tasks import drop_stale_rows
from batchgen.results.repeated_ids import repeated_ids
from batchgen.results.status import first_summary, stored_summary
from batchgen.results.summary import TOO_MANY_NOT_OK, Summary
from batchgen.run import claim, retries, reuse
from batchgen.run.account import Account
from batchgen.run.cascading import AuditRun
from batchgen.run.cheap_model import CheapModel, check_cheap_model
from batchgen.run.engine_identity import EngineIdentity, require_same_model
from batchgen.run.failures import add_sheet_rows, discarded_errors, journalled_failures, name_causes
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.log_copy import LogCopy
from batchgen.run.passes import Passes, repeat_until_done
from batchgen.run.past_answers import sources_with_replaced_media
from batchgen.run.progress import Progress
from batchgen.run.runner import Readiness, Runner
from batchgen.run.summary_writer import store_summary
from batchgen.run.sweep import leftovers
from batchgen.run.sync_counts import SyncCounter
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state import cascade, parts
from batchgen.state.cascade import Audit
from batchgen.state.documents import (
    InputFile,
    JobState,
    Selection,
    Snapshot,
    TaskRef,
)
from batchgen.state.input_paths import remember_input
from batchgen.state.lease import Lease, superseded
from batchgen.state.ledger import Ledger, save_tallies
from batchgen.state.output import Output
from batchgen.state.spending import enforce_limits
from batchgen.state.tally import Tally
from batchgen.storage.base import in_parallel
from batchgen.survey.fields import check_fields
from batchgen.survey.notes import first_notes
from batchgen.survey.survey import Survey, survey_input

_PUBLISHED_AT_ONCE = 2


@dataclass(frozen=True)
class RunOptions:
    """Holds what a command asks of a run, besides finishing what is open."""

    add_input: bool = True  # False for `retry`, which does not look at the input
    sync_input: bool = False
    retry: Selection | None = None
    same_model: bool = False  # the user's word that a changed engine serves the same model


def run_job(
    job: Job,
    options: RunOptions,
    output: Output,
    runner: Runner,
    show: Callable[[Summary], None],
    log: Path | None = None,
) -> Summary:
    """Returns when every record has a result. `show` sees each summary, the last one included.

    The file `log` is copied to the output folder.
    """
    log_offset = log.stat().st_size if log else 0
    survey, readiness = _check_before_lease(job, options, output, runner)
    cheap_model = None
    if job.cascade and survey and readiness:
        cheap_model = check_cheap_model(job, survey.files, runner)
    held = Lease.acquire(output)
    with (
        Heartbeat(output, held) as heartbeat,
        LogCopy(output, held.number, log, log_offset) as log_copy,
    ):
        claim.require_conditional_writes(job, held)
        state: JobState | None
        if readiness:
            state = claim.establish(job, output, readiness.model_revision, held)
        else:  # another run may have replaced a job with no results before the lease was ours
            state = claim.existing_job(job, output, allows_new_program=not options.add_input)
        assert state
        run = _Run(
            job=job,
            options=options,
            output=output,
            state=state,
            lease_number=held.number,
            heartbeat=heartbeat,
            log_copy=log_copy,
            runner=runner,
            readiness=readiness,
            cheap_model=cheap_model,
            show=show,
        )
        return run.to_end(survey)


def _check_before_lease(
    job: Job, options: RunOptions, output: Output, runner: Runner
) -> tuple[Survey | None, Readiness | None]:
    """Raises for a mistake before anything is written.

    Returns the survey of the input unless it is a retry, and the runner's check if the job is new.
    """
    if not options.add_input:
        output.require_job()
        claim.existing_job(job, output, allows_new_program=True)
        return None, None
    state = claim.existing_job(job, output)
    pinned = job.at_commit(state.model_revision if state else None)
    follows_jobs = state is None or state.follows_jobs
    survey = survey_input(pinned, sync=options.sync_input, chains=follows_jobs)
    if state is None:
        if survey.files or not job.input.allow_removed:
            check_fields(survey)
        return survey, runner.check(job, survey, None)
    if not options.sync_input:
        refuse_changes(output, survey.files, job)
    return survey, None


class _Run:
    """Does what needs the lease."""

    def __init__(
        self,
        *,
        job: Job,
        options: RunOptions,
        output: Output,
        state: JobState,
        lease_number: int,
        heartbeat: Heartbeat,
        log_copy: LogCopy,
        runner: Runner,
        readiness: Readiness | None,
        cheap_model: CheapModel | None,
        show: Callable[[Summary], None],
    ) -> None:
        self._job = job
        self._options = options
        self._output = output
        self._state = state
        self._heartbeat = heartbeat
        self._log_copy = log_copy
        self._readiness = readiness
        self._cheap_model = cheap_model
        self._show = show

        self._ledger = Ledger(output)
        earlier = stored_summary(output) or first_summary(output, state)
        self._account = Account(job, output, lease_number, self._ledger.tally, earlier.gpu_hours)
        self._progress = Progress(job, earlier, self._account)
        self._passes = Passes(
            job=job,
            output=output,
            lease_number=lease_number,
            runner=runner,
            heartbeat=heartbeat,
            account=self._account,
            progress=self._progress,
            show=show,
        )
        self._is_marked_running = False
        self._resumes_killed_run = earlier.state == "running"
        self._new_files: list[InputFile] = []  # that this run has added
        self._unfit_files: dict[str, str] = {}  # those that may replace no rows, with the cause
        self._sync_counter: SyncCounter | None = None
        if options.sync_input and not (self._ledger.has_work or self._ledger.stale):
            self._sync_counter = SyncCounter(self._ledger)

    def to_end(self, survey: Survey | None) -> Summary:
        snapshot = None
        if survey:
            snapshot = self._next_snapshot(survey.files)
            remember_input(self._output, self._job.input)
            self._progress.set_counts(skipped_files=survey.skipped)
        try:
            if survey and snapshot:
                self._add_snapshot(survey, snapshot)
            if self._options.retry:
                self._open_round(self._options.retry)
            self._work()
            return self._conclude()
        except OutputBusyError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            with suppress(BatchgenError):
                self._record_interruption(error)
            raise

    def _next_snapshot(self, files: list[InputFile]) -> Snapshot | None:
        spec = self._job.input
        sync = self._options.sync_input
        outdated: set[str] = set()
        if sync and spec.media_paths:
            check = self._heartbeat.raise_if_ended
            outdated = sources_with_replaced_media(spec, self._output, self._ledger, check)
        update = next_update(self._ledger, files, self._job, sync, outdated)
        self._unfit_files = update.unfit
        return update.snapshot

    def _add_snapshot(self, survey: Survey, snapshot: Snapshot) -> None:
        if snapshot.groups:
            new_input = survey.only(itertools.chain.from_iterable(snapshot.groups))
            self._new_files = new_input.files
            self._check_ready(new_input)
            self._progress.add_warnings(new_input.listing_notes + first_notes(new_input))
            snapshot = arranged(new_input, snapshot, self._ledger.snapshots)
        survey.release()
        self._mark_running()
        if self._output.add_snapshot(snapshot) != snapshot:
            raise superseded(self._output)
        self._reload_ledger()

    def _check_ready(self, new_input: Survey | None = None) -> None:
        """Raises unless the job can run. It comes first, so that a mistake changes nothing."""
        enforce_limits(self._job, self._account.total)
        check_program(self._job)
        if self._account.engine is None:
            engine = EngineIdentity.of_job(self._job)
            if not self._options.same_model:
                earlier_runs = self._account.records
                require_same_model(self._job, engine, earlier_runs, self._output, self._ledger)
            self._account.engine = engine
        if self._readiness is None:
            self._readiness = self._check_runner(new_input)
        self._progress.add_warnings(self._readiness.warnings)
        self._progress.add_versions(self._readiness.versions)

    def _check_runner(self, new_input: Survey | None) -> Readiness:
        """Shows the runner the files that are still to be read."""
        unread = []
        for state in self._ledger.files():
            if not (state.fully_read or state.unreadable):
                unread.append(state.file)
        revision = self._state.model_revision
        new_input = new_input or Survey(self._job.at_commit(revision), [])
        survey = new_input.only([*new_input.files, *unread])
        return self._passes.runner.check(self._job, survey, revision)

    def _mark_running(self) -> None:
        """Comes before the first change, so a run with nothing to do leaves the job finished."""
        if self._is_marked_running:
            return
        self._is_marked_running = True
        self._log_copy.begin()
        claim.adopt_settings(self._job, self._output)
        self._output.storage.delete(self._output.success)
        self._write_activity("starting")

    def _open_round(self, selection: Selection) -> None:
        if retries.resumes_latest_round(self._job, self._output, self._ledger, selection):
            return
        given_up = retries.rows_given_up(self._ledger, selection)
        if self._ledger.left_in_round() and not given_up:
            self._work()
        self._apply_input_changes()
        check = self._heartbeat.raise_if_ended
        chosen = retries.choose_rows(self._job, self._output, self._ledger, selection, check)
        if chosen.cleaned and not chosen.counts and not self._options.add_input:
            problem = chosen.problems()[0]
            raise UsageError(f"{problem}\nNothing was changed. Run them in a new output.path.")
        self._progress.add_warnings(chosen.problems())
        if given_up:
            warning = f"The unfinished retry was given up, with {given_up:,} rows left."
            self._progress.add_warnings([warning])
        elif not chosen.counts:
            if not chosen.problems():
                self._progress.add_warnings(["There was nothing to retry."])
            return
        self._check_ready()
        self._mark_running()
        round_ = retries.next_round(self._job, self._ledger, selection, chosen)
        if self._output.add_round(round_) != round_:
            raise superseded(self._output)
        self._reload_ledger()

    def _work(self) -> None:
        self._apply_input_changes()
        if self._job.cascade:
            self._run_cascade()
        self._run_passes(lambda: self._ledger.has_work, reads_only=False)

    def _read_all_input(self) -> None:
        self._run_passes(lambda: not self._ledger.preparation.is_done, reads_only=True)

    def _run_passes(self, is_needed: Callable[[], bool], *, reads_only: bool) -> None:
        def run_pass() -> None:
            self._check_ready()
            self._mark_running()
            self._passes.run(self._ledger, self._state.model_revision, reads_only=reads_only)
            save_tallies(self._output, self._ledger.parts)
            self._reload_ledger()
            if not reads_only:
                self._apply_input_changes()

        repeat_until_done(run_pass, lambda: self._progress_marker() if is_needed() else None)

    def _reload_ledger(self) -> None:
        self._ledger = Ledger(self._output, self._ledger.parts)

    def _progress_marker(self) -> object:
        """Returns a value that changes whenever a task is finished or a window is read."""
        window_count = sum(1 for _ in self._ledger.windows())
        return set(self._ledger.pending), window_count

    def _apply_input_changes(self) -> None:
        """Keeps the answers of unchanged records, and then drops the rows of the old input."""
        complete_tasks = self._carry_answers_over()
        if self._ledger.stale:
            self._drop_stale_rows()
        if complete_tasks:
            publish = partial(reuse.publish_complete, self._output, self._ledger)
            in_parallel(publish, complete_tasks, _PUBLISHED_AT_ONCE)
            self._reload_ledger()

    def _carry_answers_over(self) -> list[TaskRef]:
        """Returns the tasks that have all their answers by then."""
        first = reuse.first_awaiting_answers(self._output, self._ledger)
        if first is None:
            return []
        self._mark_running()
        self._read_all_input()
        self._write_activity("finding the answers that can be kept")
        save_sample_answers(self._output, self._ledger)
        check = self._heartbeat.raise_if_ended
        carried = reuse.carry_over(self._job.input, self._output, self._ledger, first, check)
        self._progress.set_counts(kept_answers=carried.moved + carried.restored)
        if self._sync_counter:
            self._sync_counter.moved_answers += carried.moved
            self._sync_counter.restored_answers += carried.restored
        return carried.complete_tasks

    def _drop_stale_rows(self) -> None:
        ledger = self._ledger

        def rewrite_part(task: TaskRef) -> None:
            drop_stale_rows(self._output, task, ledger.scope, ledger.parts[task.name])

        self._mark_running()
        at_once = parts.at_once(ledger.parts[name] for name in ledger.stale)
        in_parallel(rewrite_part, ledger.stale.values(), at_once)
        self._reload_ledger()

    def _run_cascade(self) -> None:
        """Leaves the tasks with only those records open that the main model must answer."""
        self._read_all_input()
        assert self._ledger.cascade
        if unaudited_tasks(self._ledger):
            opened = self._open_audit()
            self._ledger.cascade.audits[opened.number] = opened
        for audit in self._ledger.cascade.open_audits:
            self._check_ready()
            self._mark_running()
            audit_run = AuditRun(
                passes=self._passes,
                ledger=self._ledger,
                audit=audit,
                main_revision=self._state.model_revision,
                check_cheap_model=self._check_cheap_model,
                write_activity=self._write_activity,
            )
            audit_run.to_end()
            self._reload_ledger()

    def _open_audit(self) -> Audit:
        assert self._job.cascade
        self._check_ready()
        self._mark_running()
        members = find_members(self._output, self._ledger, self._heartbeat.raise_if_ended)
        # A chat model needs the fewest records. With too few even for that, neither is checked.
        audit = new_audit(self._ledger, members, self._job.cascade.task or "chat", revision=None)
        if audit.audit_rate:
            task, readiness = self._check_cheap_model()
            audit = new_audit(self._ledger, members, task, readiness.model_revision)
        return cascade.store_once(self._output, self._output.audits, audit)

    def _check_cheap_model(self, audit: Audit | None = None) -> CheapModel:
        """An audit that has begun goes on with the task and the commit that it began with."""
        checked = self._cheap_model
        if checked is None or (audit and audit.task != checked.task):
            task = audit.task if audit else None
            revision = audit.revision if audit else None
            runner = self._passes.runner
            checked = check_cheap_model(self._job, self._new_files, runner, task, revision)
            self._cheap_model = checked
        self._progress.add_warnings(checked.readiness.warnings)
        return checked

    def _conclude(self) -> Summary:
        output = self._output
        self._raise_if_superseded()
        if self._is_marked_running or not output.storage.stat(output.success):
            self._sweep()
        if self._is_marked_running and self._options.retry:
            self._progress.add_warnings(discarded_errors(self._ledger))
        try:
            self._require_whole_input()
        except UnreadableFileError:
            retries.mark_round_ended(output, self._ledger)
            raise
        if self._is_marked_running or self._resumes_killed_run:
            rows = self._ledger.tally.records
            repeats = repeated_ids(output, rows, self._job.input.storage_options)
            earlier = retries.rows_by_earlier_code(output, self._ledger)
            self._progress.set_counts(repeated_ids=repeats, by_earlier_code=earlier)
        exit_code = 0
        if warning := _too_many_not_ok(self._ledger, self._job.output.max_failed_fraction):
            exit_code = TOO_MANY_NOT_OK
            self._progress.add_warnings([warning])
            output.storage.delete(output.success)
        summary = self._progress.ended(self._ledger, exit_code)
        if self._sync_counter:
            summary.sync = self._sync_counter.counts(self._ledger)
        if self._is_marked_running:
            self._add_sheet_rows(summary)
        self._write(summary)
        if summary.exit_code == 0:
            output.storage.create(output.success, b"")
            if self._heartbeat.is_superseded():
                output.storage.delete(output.success)
                raise superseded(output)
        retries.mark_round_ended(output, self._ledger)
        return summary

    def _require_whole_input(self) -> None:
        if self._unfit_files:
            self._mark_running()
            causes = [f"{url}: {cause}." for url, cause in self._unfit_files.items()]
            raise UnreadableFileError(
                "Some input is empty or only partly there, so the records that it would replace "
                f"keep their rows.\n{listed(causes)}\nSubmit the job again when these files are "
                "whole. To drop a file's rows, remove the file and pass --sync-input."
            )
        unreadable = [state for state in self._ledger.files() if state.unreadable]
        if unreadable:
            self._mark_running()
            causes = [f"{state.file.url}: {state.unreadable}." for state in unreadable]
            raise UnreadableFileError(
                f"Some input could not be read to its end.\n{listed(causes)}\n"
                "All other files are done. Mend or remove these, and submit the job again."
            )

    def _record_interruption(self, error: BaseException) -> None:
        failures = Tally()
        if self._is_marked_running:
            self._ledger.catch_up()
        if isinstance(error, LimitError) and "max_failed_records" in error.limits:
            failures = journalled_failures(self._output, self._ledger)
            name_causes(error, Tally.sum([self._ledger.tally, failures]))
        if self._is_marked_running and not self._heartbeat.is_superseded():
            self._output.storage.delete(self._output.success)
            cause = Failure.of(signals.cause_of(error))
            summary = self._progress.ended(self._ledger, cause.exit_code, cause.message, failures)
            if isinstance(error, LimitError):  # any other end, such as a signal, must be prompt
                self._add_sheet_rows(summary)
            self._write(summary)

    def _add_sheet_rows(self, summary: Summary) -> None:
        add_sheet_rows(summary, self._job.at_commit(self._state.model_revision), self._ledger)

    def _sweep(self) -> None:
        urls = leftovers(self._output, self._ledger)
        if urls:
            self._raise_if_superseded()  # a newer run may need them
        in_parallel(self._output.storage.delete, urls)

    def _raise_if_superseded(self) -> None:
        if self._heartbeat.is_superseded():
            raise superseded(self._output)

    def _write_activity(self, activity: str) -> None:
        self._write(self._progress.running(self._ledger, StatusUpdate(waiting_for=activity)))

    def _write(self, summary: Summary) -> None:
        """Stores the summary before it shows it, because `--detach` returns on what is shown."""
        try:
            store_summary(self._output, summary)
        finally:
            self._show(summary)


def _too_many_not_ok(ledger: Ledger, max_share: float) -> str | None:
    """Returns a warning if too many rows are not `ok`, in the whole job or in its latest files."""
    tallies = {
        "the records": ledger.tally,
        "the records in the files added last": ledger.latest_snapshot_tally(),
    }
    for which, tally in tallies.items():
        share = (tally.records - tally.ok) / tally.records if tally.records else 0
        if share > max_share:
            return (
                f"{share:.1%} of {which} are not ok; "
                f"output.max_failed_fraction allows {max_share:.1%}."
            )
    return None
