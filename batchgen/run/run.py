"""Runs a job once: it checks, takes the lease, lists the input, works and concludes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from batchgen.errors import (
    BatchgenError,
    Failure,
    LimitError,
    NoSpaceError,
    OutputBusyError,
    UnreadableFileError,
    UsageError,
    listed,
)
from batchgen.prepare.arrangement import arranged
from batchgen.prepare.snapshots import next_update, refuse_changes
from batchgen.programs.link import check_program
from batchgen.replica.tasks import drop_stale_rows
from batchgen.results.repeats import repeated_ids
from batchgen.results.status import first_summary, stored_summary
from batchgen.results.summary import Summary
from batchgen.run import claim, reuse
from batchgen.run.account import Account
from batchgen.run.engine_identity import EngineIdentity, require_same_model
from batchgen.run.failures import journalled_failures, name_causes
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.log_copy import LogCopy
from batchgen.run.past_answers import sources_with_replaced_media
from batchgen.run.progress import Progress
from batchgen.run.runner import Pipeline, Readiness, Runner, Work
from batchgen.run.stages import Stages
from batchgen.run.summary_writer import SummaryWriter, store_summary
from batchgen.run.sweep import leftovers
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state import parts
from batchgen.state.documents import (
    InputFile,
    JobState,
    Round,
    Selection,
    Snapshot,
    TaskRef,
    snapshot_of,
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


@dataclass(frozen=True)
class RunOptions:
    """Holds what a command asks of a run, besides finishing what is open."""

    add_input: bool = True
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
    logged = log.stat().st_size if log else 0
    if not options.add_input:
        output.require_job()
    is_retry = not options.add_input
    state = claim.existing_job(job, output, takes_program=is_retry)
    survey = readiness = None
    if options.add_input:
        pinned = job.at_commit(state.model_revision if state else None)
        chains = state is None or state.follows_jobs
        survey = survey_input(pinned, sync=options.sync_input, chains=chains)
        if state is None:
            if survey.files or not job.input.allow_removed:
                check_fields(survey)
            readiness = runner.check(job, survey, None)
        elif not options.sync_input:
            refuse_changes(output, survey.files, job)
    held = Lease.acquire(output)
    with (
        Heartbeat(output, held) as heartbeat,
        LogCopy(output, held.number, log, logged) as log_copy,
    ):
        claim.require_conditional_writes(job, held)
        if readiness:
            state = claim.establish(job, output, readiness.model_revision, held)
        else:  # another run may have replaced a job with no results before the lease was ours
            state = claim.existing_job(job, output, takes_program=is_retry)
        assert state
        run = _Run(job, output, state, held, heartbeat, runner, show, readiness, log_copy)
        return run.to_end(options, survey)


class _Run:
    def __init__(
        self,
        job: Job,
        output: Output,
        state: JobState,
        held: Lease,
        heartbeat: Heartbeat,
        runner: Runner,
        show: Callable[[Summary], None],
        readiness: Readiness | None,
        log_copy: LogCopy,
    ) -> None:
        self._log_copy = log_copy
        self._job, self._output, self._state = job, output, state
        self._lease, self._heartbeat = held, heartbeat
        self._runner, self._show, self._readiness = runner, show, readiness
        self._ledger = Ledger(output)
        earlier = stored_summary(output) or first_summary(output, state)
        self._account = Account(job, output, held.number, self._ledger.tally, earlier.gpu_hours)
        self._progress = Progress(job, earlier, self._account)
        self._is_open = self._is_same_model = False
        self._unfit_files: dict[str, str] = {}
        self._passes = 0

    def to_end(self, options: RunOptions, survey: Survey | None) -> Summary:
        snapshot, self._is_same_model = None, options.same_model
        if survey:
            snapshot = self._next_snapshot(survey.files, options.sync_input)
            remember_input(self._output, self._job.input)
            self._progress.count(skipped_files=survey.skipped)
        try:
            if survey and snapshot:
                if snapshot.groups:
                    new = survey.only(file for group in snapshot.groups for file in group)
                    self._get_ready(new)
                    self._progress.learn(new.listing_notes + first_notes(new))
                    snapshot = arranged(new, snapshot, self._ledger.snapshots)
                survey.release()
                self._reopen()
                if self._output.add_snapshot(snapshot) != snapshot:
                    raise superseded(self._output)
                self._reload()
            if options.retry:
                self._open_round(options.retry, is_asked_alone=not options.add_input)
            self._work()
            return self._conclude()
        except OutputBusyError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            with suppress(BatchgenError):
                self._interrupt(error)
            raise

    def _next_snapshot(self, files: list[InputFile], sync: bool) -> Snapshot | None:
        spec = self._job.input
        outdated: set[str] = set()
        if sync and spec.media_paths:
            check = self._heartbeat.raise_if_ended
            outdated = sources_with_replaced_media(spec, self._output, self._ledger, check)
        update = next_update(self._ledger, files, self._job, sync, outdated)
        self._unfit_files = update.unfit
        return update.snapshot

    def _get_ready(self, new: Survey | None = None) -> None:
        """Comes before any change, so that a mistake leaves the job as it was."""
        enforce_limits(self._job, self._account.total)
        check_program(self._job)
        if self._account.engine is None:
            engine, earlier = EngineIdentity.of_job(self._job), self._account.records
            if not self._is_same_model:
                require_same_model(self._job, engine, earlier, self._output, self._ledger)
            self._account.engine = engine
        if self._readiness is None:
            unread = [s.file for s in self._ledger.files() if not (s.fully_read or s.unreadable)]
            revision = self._state.model_revision
            new = new or Survey(self._job.at_commit(revision), [])
            survey = new.only([*new.files, *unread])
            self._readiness = self._runner.check(self._job, survey, revision)
        self._progress.learn(self._readiness.warnings, self._readiness.versions)

    def _reopen(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._log_copy.begin()
            claim.adopt_settings(self._job, self._output)
            self._output.storage.delete(self._output.success)
            self._write(self._progress.running(self._ledger, StatusUpdate(waiting_for="starting")))

    def _open_round(self, selection: Selection, *, is_asked_alone: bool) -> None:
        if self._ledger.left_in_round():
            if self._ledger.rounds[-1].selection == selection:
                return  # the same command again: it resumes
            self._work()
        self._drop_stale_rows()
        counts = {n: part.tally.selected_by(selection) for n, part in self._ledger.parts.items()}
        tasks = {name: count for name, count in counts.items() if count}
        cleaned = self._output.cleaned_snapshots()
        if gone := sum(tasks.pop(name) for name in list(tasks) if snapshot_of(name) <= cleaned):
            problem = f"{gone:,} rows cannot be retried: `batchgen clean` removed their requests."
            if is_asked_alone and not tasks:
                raise UsageError(f"{problem}\nNothing was changed. Run them in a new output.path.")
            self._progress.learn([problem])
        if not tasks:
            self._progress.learn([] if gone else ["There was nothing to retry."])
            return
        self._get_ready()
        self._reopen()
        round_ = Round(
            len(self._ledger.rounds) + 1, selection, tasks, datetime.now(UTC).isoformat()
        )
        if self._output.add_round(round_) != round_:
            raise superseded(self._output)
        self._reload()

    def _work(self) -> None:
        self._drop_stale_rows()
        self._in_passes(lambda: self._ledger.has_work, reads_only=False)

    def _in_passes(self, is_needed: Callable[[], bool], *, reads_only: bool) -> None:
        """Passes over what is left. One is usually enough; storage alone says when it is."""
        passes_without_progress = 0
        while is_needed():
            before = self._left()
            self._get_ready()
            self._reopen()
            self._one_pass(reads_only=reads_only)
            save_tallies(self._output, self._ledger.parts)
            self._reload()
            if not reads_only:
                self._drop_stale_rows()
            passes_without_progress = passes_without_progress + 1 if self._left() == before else 0
            if passes_without_progress == 2:
                raise BatchgenError("The pipeline keeps ending with work left. See the log.")

    def _reload(self) -> None:
        self._ledger = Ledger(self._output, self._ledger.parts)

    def _left(self) -> tuple[set[str], int]:
        return set(self._ledger.pending), sum(1 for _ in self._ledger.windows())

    def _drop_stale_rows(self) -> None:
        whole = self._carry_answers_over()
        ledger = self._ledger
        if ledger.stale:
            self._reopen()
            in_parallel(
                lambda ref: drop_stale_rows(
                    self._output, ref, ledger.scope, ledger.parts[ref.name]
                ),
                ledger.stale.values(),
                parts.at_once(ledger.parts[name] for name in ledger.stale),
            )
            self._reload()
        if whole:
            in_parallel(lambda ref: reuse.publish_whole(self._output, self._ledger, ref), whole, 2)
            self._reload()

    def _carry_answers_over(self) -> list[TaskRef]:
        """Returns the tasks that have all their answers by then."""
        if (first := reuse.first_unserved(self._output, self._ledger)) is None:
            return []
        self._reopen()
        self._in_passes(lambda: not self._ledger.preparation.is_done, reads_only=True)
        keeping = StatusUpdate(waiting_for="finding the answers that can be kept")
        self._write(self._progress.running(self._ledger, keeping))
        check = self._heartbeat.raise_if_ended
        count, whole = reuse.carry_over(self._job.input, self._output, self._ledger, first, check)
        self._progress.count(kept_answers=count)
        return whole

    def _one_pass(self, *, reads_only: bool) -> None:
        ledger = self._ledger
        self._passes += 1
        work = Work(
            self._job,
            self._state.model_revision,
            self._lease.number,
            ledger.scope,
            tasks=[] if reads_only else list(ledger.pending.values()),
            expects_tasks=not ledger.preparation.is_done,
            spent=self._account.total,
            reads_only=reads_only,
            pass_number=self._passes,
            input_bytes=ledger.bytes_left(),
        )
        with (
            SummaryWriter(self._output, self._heartbeat) as writer,
            self._runner.start(work) as pipeline,
        ):
            stages = Stages(self._job, self._output, ledger, pipeline, reads_only=reads_only)
            try:
                self._follow(pipeline, stages, writer)
            except NoSpaceError as error:
                raise stages.explained(error) from None
            finally:
                self._account.close(pipeline.stop())

    def _follow(self, pipeline: Pipeline, stages: Stages, writer: SummaryWriter) -> None:
        ledger = self._ledger
        stages.advance()
        for update in pipeline.updates():
            sys.stderr.write(update.printed)
            for manifest in update.manifests:
                ledger.add_manifest(manifest)
            for name, part in update.parts.items():
                ledger.add_part(name, part)
            if update.manifests and not update.failure:
                stages.advance()
            if not stages.has_replicas:
                update.waiting_for = "no replica is needed yet"
            has_answered = bool(update.parts) or any(one.records for one in update.replicas)
            self._account.update(update.spent, update.in_flight, has_answered)
            summary = self._progress.running(ledger, update, stages.current)
            if update.failure:
                raise update.failure.error()
            self._heartbeat.raise_if_ended()
            self._show(summary)
            if update.is_finished or not ledger.has_work:
                return
            self._progress.learn(writer.offer(summary, ledger))

    def _conclude(self) -> Summary:
        ledger, output = self._ledger, self._output
        if self._heartbeat.is_superseded():
            raise superseded(output)
        if self._is_open or not output.storage.stat(output.success):
            self._sweep()
        if self._unfit_files:
            self._reopen()
            causes = [f"{url}: {cause}." for url, cause in self._unfit_files.items()]
            raise UnreadableFileError(
                "Some input is empty or only partly there, so the records that it would replace "
                f"keep their rows.\n{listed(causes)}\nSubmit the job again when these files are "
                "whole. To drop a file's rows, remove the file and pass --sync-input."
            )
        if unreadable := [f"{s.file.url}: {s.unreadable}." for s in ledger.files() if s.unreadable]:
            self._reopen()
            raise UnreadableFileError(
                f"Some input could not be read to its end.\n{listed(unreadable)}\n"
                "All other files are done. Mend or remove these, and submit the job again."
            )
        if self._is_open:
            options = self._job.input.storage_options
            self._progress.count(repeated_ids=repeated_ids(output, ledger.tally.records, options))
        limit = self._job.output.max_failed_fraction
        share, latest = _share_not_ok(ledger.tally), _share_not_ok(ledger.latest_snapshot_tally())
        if max(share, latest) > limit:
            which = "the records" if share > limit else "the records in the files added last"
            self._progress.learn(
                [
                    f"{share if share > limit else latest:.1%} of {which} are not ok; "
                    f"output.max_failed_fraction allows {limit:.1%}."
                ]
            )
            output.storage.delete(output.success)
        summary = self._progress.ended(ledger, 3 if max(share, latest) > limit else 0)
        self._write(summary)
        if summary.exit_code == 0:
            output.storage.create(output.success, b"")
            if self._heartbeat.is_superseded():
                output.storage.delete(output.success)
                raise superseded(output)
        return summary

    def _interrupt(self, error: BaseException) -> None:
        failures = Tally()
        if self._is_open:
            self._ledger.catch_up()
        if isinstance(error, LimitError) and "max_failed_records" in error.limits:
            failures = journalled_failures(self._output, self._ledger)
            name_causes(error, Tally.sum([self._ledger.tally, failures]))
        if self._is_open and not self._heartbeat.is_superseded():
            self._output.storage.delete(self._output.success)
            failure = Failure.of(error)
            self._write(
                self._progress.ended(self._ledger, failure.exit_code, failure.message, failures)
            )

    def _sweep(self) -> None:
        output = self._output
        spare = leftovers(output, self._ledger)
        if spare and self._heartbeat.is_superseded():
            raise superseded(output)
        in_parallel(output.storage.delete, spare)

    def _write(self, summary: Summary) -> None:
        """Stores it first, because `--detach` returns on what is shown."""
        try:
            store_summary(self._output, summary)
        finally:
            self._show(summary)


def _share_not_ok(tally: Tally) -> float:
    return (tally.records - tally.ok) / tally.records if tally.records else 0
