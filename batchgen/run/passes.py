"""Starts a pass over what is left of a job, and follows it to its end."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from batchgen.errors import BatchgenError, NoSpaceError
from batchgen.results.summary import SideProgress, Summary
from batchgen.run.account import Account
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.progress import Progress
from batchgen.run.runner import Pipeline, Runner, Work
from batchgen.run.stages import Stages
from batchgen.run.summary_writer import SummaryWriter
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.documents import SidePass, TaskRef
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.spending import Spending

_MAX_PASSES_WITHOUT_PROGRESS = 2


def repeat_until_done(run_pass: Callable[[], None], what_is_left: Callable[[], object]) -> None:
    """One pass is usually enough, but only storage can tell.

    `what_is_left` returns a value that changes with any progress, and is false at the end.
    """
    passes_without_progress = 0
    left = what_is_left()
    while left:
        run_pass()
        left_before = left
        left = what_is_left()
        if left == left_before:
            passes_without_progress += 1
        else:
            passes_without_progress = 0
        if passes_without_progress == _MAX_PASSES_WITHOUT_PROGRESS:
            raise BatchgenError("The pipeline keeps ending with work left. See the log.")


@dataclass(frozen=True)
class SideWork:
    """Describes a pass whose answers go to a folder apart from the results."""

    job: Job
    revision: str | None
    side_pass: SidePass
    tasks: list[TaskRef]
    progress: SideProgress  # as it stands before the pass


@dataclass
class Passes:
    job: Job
    output: Output
    lease_number: int
    runner: Runner
    heartbeat: Heartbeat
    account: Account
    progress: Progress
    show: Callable[[Summary], None]
    _count: int = 0
    # The GPUs of an engine that is kept between two passes, and since when it has been idle.
    _idle_gpus: float = 0
    _idle_since: float = 0

    def run(self, ledger: Ledger, revision: str | None, *, reads_only: bool) -> None:
        tasks = list(ledger.pending.values())
        if reads_only:
            tasks.clear()
        work = replace(
            self._next_work(self.job, revision, ledger),
            tasks=tasks,
            expects_tasks=not ledger.preparation.is_done,
            reads_only=reads_only,
        )
        with (
            SummaryWriter(self.output, self.heartbeat) as writer,
            self.runner.start(work) as pipeline,
        ):
            stages = Stages(self.job, self.output, ledger, pipeline, reads_only=reads_only)
            try:
                self._follow(ledger, pipeline, stages, writer)
            except NoSpaceError as error:
                raise stages.explained(error) from None
            finally:
                self.account.close(pipeline.stop())

    def run_aside(self, ledger: Ledger, side: SideWork) -> None:
        """All the input must have been read. The main model's engine is kept for the next pass."""
        work = replace(
            self._next_work(side.job, side.revision, ledger),
            scope=replace(ledger.scope, side_pass=side.side_pass, has_scores=True),
            tasks=side.tasks,
            next_job=self.job,
        )
        with (
            SummaryWriter(self.output, self.heartbeat) as writer,
            self.runner.start(work) as pipeline,
        ):
            try:
                self._follow_aside(ledger, pipeline, side, writer)
            finally:
                self.account.close(pipeline.stop())

    def _next_work(self, job: Job, revision: str | None, ledger: Ledger) -> Work:
        self._charge_idle_gpus()
        self._count += 1
        return Work(
            job=job,
            model_revision=revision,
            lease=self.lease_number,
            scope=ledger.scope,
            tasks=[],
            expects_tasks=False,
            spent=self.account.total,
            pass_number=self._count,
            input_bytes=ledger.bytes_left(),
        )

    def _charge_idle_gpus(self) -> None:
        if self._idle_gpus:
            hours = (time.monotonic() - self._idle_since) / 3600
            self.account.close(self.account.total + Spending(gpu_hours=self._idle_gpus * hours))
        self._idle_gpus = 0

    def _follow(
        self, ledger: Ledger, pipeline: Pipeline, stages: Stages, writer: SummaryWriter
    ) -> None:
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
            self.account.update(update.spent, update.in_flight, _has_answered(update))
            summary = self.progress.running(ledger, update, stages.current)
            self._show_unless_ended(update, summary)
            if update.is_finished or not ledger.has_work:
                return
            self.progress.add_warnings(writer.write_if_due(summary, ledger))

    def _follow_aside(
        self, ledger: Ledger, pipeline: Pipeline, side: SideWork, writer: SummaryWriter
    ) -> None:
        is_main_model = not side.job.is_cheap_job
        published: dict[str, int] = {}  # the records of each task
        pipeline.start_replicas()
        for update in pipeline.updates():
            published |= {name: part.tally.records for name, part in update.parts.items()}
            counts = {name: tally.records for name, tally in update.unpublished.items()} | published
            done = side.progress.done + sum(counts.values())
            progress = side.progress.model_copy(update={"done": done})
            has_main_answer = is_main_model and _has_answered(update)
            self.account.update(update.spent, update.in_flight, has_main_answer)
            summary = self.progress.running_aside(ledger, update, progress)
            self._show_unless_ended(update, summary)
            if update.is_finished:
                if is_main_model:
                    self._idle_gpus = sum(replica.gpus for replica in update.replicas)
                    self._idle_since = time.monotonic()
                return
            self.progress.add_warnings(writer.write_if_due(summary, ledger))

    def _show_unless_ended(self, update: StatusUpdate, summary: Summary) -> None:
        if update.failure:
            raise update.failure.error()
        self.heartbeat.raise_if_ended()
        self.show(summary)


def _has_answered(update: StatusUpdate) -> bool:
    return bool(update.parts) or any(replica.records for replica in update.replicas)
