"""Leads an audit through its stages. Each looks in storage for what is done already.

The cheap model goes first. Each engine then loads once, even if the GPUs cannot hold both.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchgen.cascade import guesses, labelling
from batchgen.cascade.audit import AuditedTask, audited_tasks
from batchgen.errors import BatchgenError, Misconfigured, PoisonRecordsError, UsageError
from batchgen.results.summary import SideProgress, SideStage
from batchgen.run.cheap_model import about_cheap_model
from batchgen.run.passes import Passes, SideWork, repeat_until_done
from batchgen.spec.job import Job
from batchgen.state import bitmaps, cascade, parts
from batchgen.state.cascade import Audit, Cut, Labelling
from batchgen.state.documents import SidePass
from batchgen.state.lease import superseded
from batchgen.state.ledger import Ledger
from batchgen.state.spending import enforce_limits

# Their subclasses are about a limit, storage or the lease, whichever model is at work.
_ENGINE_ERRORS = (BatchgenError, Misconfigured, PoisonRecordsError, UsageError)


@dataclass
class AuditRun:
    passes: Passes
    ledger: Ledger
    audit: Audit
    main_revision: str | None
    check_cheap_model: Callable[[Audit], object]
    write_activity: Callable[[str], None]

    def to_end(self) -> None:
        """Returns once the tasks' journals have every answer that the main model need not give."""
        assert self.ledger.cascade
        output = self.passes.output
        number = self.audit.number
        check = self.passes.heartbeat.raise_if_ended
        tasks = audited_tasks(output, self.ledger, self.audit, check)
        has_sample = bool(tasks and self.audit.audit_rate)

        cut = self.ledger.cascade.cuts.get(number)
        if cut is None:
            cut = self._find_cut(tasks) if has_sample else _too_few(number, tasks)
            check()
            cut = cascade.store_once(output, output.cuts, cut)
            self.ledger.cascade.cuts[number] = cut

        done = Labelling(number)
        if has_sample:
            self.write_activity("saving the labels that the audit allows")
            done = labelling.fill_journals(output, cut, tasks, check)
        check()
        cascade.store_once(output, output.labellings, done)
        if self.passes.heartbeat.is_superseded():  # the newer run may be reading these
            raise superseded(output)
        output.clear(cascade.work_folder(output, number))

    def _find_cut(self, tasks: list[AuditedTask]) -> Cut:
        self._ask_cheap_model(tasks)
        self._ask_main_model(tasks)
        self.write_activity("comparing the two models")
        passes = self.passes
        check = passes.heartbeat.raise_if_ended
        return guesses.judge(passes.job, passes.output, self.audit, tasks, check)

    def _ask_cheap_model(self, tasks: list[AuditedTask]) -> None:
        audit = self.audit
        cheap_job = self.passes.job.cheap_job(audit.task)
        side_pass = SidePass(
            folder=cascade.cheap_folder(self.passes.output, audit.number),
            wanted={task.ref.name: task.members for task in tasks},
            kind=cheap_job.request.kind,
            model=cheap_job.model.name,
        )
        if self._unpublished(side_pass):
            self.check_cheap_model(audit)
        try:
            self._run_to_end(cheap_job, audit.revision, side_pass, "cheap")
        except BatchgenError as error:
            if type(error) in _ENGINE_ERRORS:
                raise about_cheap_model(error) from None
            raise

    def _ask_main_model(self, tasks: list[AuditedTask]) -> None:
        wanted = {}
        for task in tasks:
            positions = np.flatnonzero(task.draw().is_sampled)
            if positions.size:
                wanted[task.ref.name] = bitmaps.packed(positions)
        folder = cascade.sample_folder(self.passes.output, self.audit.number)
        self._run_to_end(self.passes.job, self.main_revision, SidePass(folder, wanted), "audit")

    def _run_to_end(
        self, job: Job, revision: str | None, side_pass: SidePass, stage: SideStage
    ) -> None:
        counts = {
            name: len(bitmaps.positions_in(bitmap)) for name, bitmap in side_pass.wanted.items()
        }
        total = sum(counts.values())

        def run_pass() -> None:
            enforce_limits(job, self.passes.account.total)
            left = self._unpublished(side_pass)
            refs = [ref for ref in self.ledger.tasks() if ref.name in left]
            done = total - sum(counts[name] for name in left)
            progress = SideProgress(name=stage, done=done, total=total)
            self.passes.run_aside(self.ledger, SideWork(job, revision, side_pass, refs, progress))

        repeat_until_done(run_pass, lambda: self._unpublished(side_pass))

    def _unpublished(self, side_pass: SidePass) -> set[str]:
        side_output = self.passes.output.of_side_pass(side_pass.folder)
        return side_pass.wanted.keys() - parts.list_parts(side_output).keys()


def _too_few(number: int, tasks: list[AuditedTask]) -> Cut:
    records = sum(task.member_count for task in tasks)
    if not records:
        return Cut(number, why_not="none of them was left for the cheap model to read")
    why_not = f"{records:,} records are too few: proving anything would take most of them"
    return Cut(number, why_not=why_not)
