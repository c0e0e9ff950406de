"""Opens an audit for the records that have none, and draws its sample."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from batchgen.cascade import promise
from batchgen.replica.tasks import read_records
from batchgen.state import bitmaps, dropping, media_versions, parts, tables
from batchgen.state.cascade import Audit, CheapTask, sample_folder
from batchgen.state.documents import TaskRef
from batchgen.state.journal import Journal, entry_of, tasks_in
from batchgen.state.ledger import Ledger
from batchgen.state.media_versions import TaskFiles
from batchgen.state.output import Output
from batchgen.storage.base import in_parallel

Value = TypeVar("Value")
Check = Callable[[], None]  # raises if the run must end

# Each task in memory may have 100 MiB of vectors.
_TASKS_AT_ONCE = 2


def new_salt() -> str:
    return secrets.token_hex(16)


def unaudited_tasks(ledger: Ledger) -> list[TaskRef]:
    assert ledger.cascade
    last_audited = max(ledger.cascade.audits, default=0)
    new_tasks = [task for task in ledger.pending.values() if task.snapshot > last_audited]
    return [task for task in new_tasks if task.name not in ledger.parts]


class Members(NamedTuple):
    by_task: dict[str, bytes]  # as in `Audit`
    total: int


def find_members(output: Output, ledger: Ledger, check: Check) -> Members:
    """Reads the `unaudited_tasks`. A record that has kept its answer in a sync is left out."""

    def members_of(ref: TaskRef) -> tuple[bytes, int]:
        records = read_records(output, ref)
        is_member = records["cheap_text"].is_valid().to_numpy() & _is_kept(records, ledger, ref)
        for entry in Journal(output, ref.name, 0).entries():
            is_member[entry["position"].to_numpy()] = False
        return bitmaps.packed(np.flatnonzero(is_member)), int(is_member.sum())

    refs = unaudited_tasks(ledger)
    by_task = {}
    total = 0
    for ref, (bitmap, count) in zip(refs, for_each(members_of, refs, check), strict=True):
        total += count
        if count:
            by_task[ref.name] = bitmap
    return Members(by_task, total)


def new_audit(ledger: Ledger, members: Members, task: CheapTask, revision: str | None) -> Audit:
    assert ledger.cascade
    labels = len(ledger.cascade.choices)
    rates = promise.sampling_rates(ledger.cascade.spec, task, members.total, labels)
    return Audit(
        number=len(ledger.snapshots),
        task=task,
        revision=revision,
        salt=new_salt(),
        members=members.by_task,
        training_rate=rates.training,
        audit_rate=rates.audit,
    )


class Draw(NamedTuple):
    """Each array has an item for each of a task's records, by its position."""

    is_member: np.ndarray
    is_training: np.ndarray
    is_audited: np.ndarray
    tiebreaks: np.ndarray

    @property
    def is_sampled(self) -> np.ndarray:
        return np.asarray(self.is_training | self.is_audited)


@dataclass(frozen=True)
class AuditedTask:
    audit: Audit
    ref: TaskRef
    members: bytes  # the audit's bitmap, less the records that a later sync has dropped

    @property
    def member_count(self) -> int:
        return len(bitmaps.positions_in(self.members))

    def draw(self) -> Draw:
        audit = self.audit
        is_member = bitmaps.flags_of(self.members, self.ref.records)
        lots = self._uniform("sample")
        is_training = is_member & (lots < audit.training_rate)
        end_of_audit = audit.training_rate + (1 - audit.training_rate) * audit.audit_rate
        is_audited = is_member & ~is_training & (lots < end_of_audit)
        return Draw(is_member, is_training, is_audited, self._uniform("tiebreak"))

    def sample_answers(self, output: Output) -> pa.Table:
        """Returns the main model's results for the sampled records, each with its `position`."""
        is_sampled = self.draw().is_sampled
        if not is_sampled.any():
            return with_positions(tables.RESULT_SCHEMA.empty_table())
        side_output = output.of_side_pass(sample_folder(output, self.audit.number))
        answers = with_positions(parts.read_rows(side_output, self.ref.name))
        return answers.filter(is_sampled[answers["position"].to_numpy()])

    def _uniform(self, purpose: str) -> np.ndarray:
        """Hashes each position to a number from 0 to 1, the same in every release."""
        seed = f"{self.audit.salt}:{purpose}:{self.ref.name}".encode()
        data = hashlib.shake_128(seed).digest(8 * self.ref.records)
        top_bits = np.frombuffer(data, "<u8") >> np.uint64(11)  # a float holds 53
        return np.asarray(top_bits / 2**53)


def audited_tasks(output: Output, ledger: Ledger, audit: Audit, check: Check) -> list[AuditedTask]:
    """Returns those of the audit's tasks that still have a member."""

    def audited(ref: TaskRef) -> AuditedTask:
        members = audit.members[ref.name]
        if len(ledger.snapshots) > audit.number:
            is_kept = _is_kept(read_records(output, ref), ledger, ref)
            positions = bitmaps.positions_in(members)
            members = bitmaps.packed(positions[is_kept[positions]])
        return AuditedTask(audit, ref, members)

    refs = [ref for ref in ledger.tasks() if ref.name in audit.members]
    return [task for task in for_each(audited, refs, check) if task.members]


class PartialSample(NamedTuple):
    task: TaskRef
    answers: pa.Table  # as a journal takes them
    files: TaskFiles


def samples_so_far(output: Output, ledger: Ledger) -> Iterator[PartialSample]:
    """Yields the main model's answers for the open audits, which the job's journals may lack."""
    if ledger.cascade is None:
        return
    for audit in ledger.cascade.open_audits:
        side_output = output.of_side_pass(sample_folder(output, audit.number))
        published = parts.list_parts(side_output)
        journalled = set(tasks_in(side_output))
        for ref in ledger.tasks():
            if ref.name in published:
                answers = with_positions(parts.read_rows(side_output, ref.name))
                yield PartialSample(ref, answers, media_versions.load(side_output, ref.name, 0))
            elif ref.name in journalled:
                journal = Journal(side_output, ref.name, 0)
                results, _ = journal.replay()
                yield PartialSample(ref, entry_of(results), journal.files)


def with_positions(side_rows: pa.Table) -> pa.Table:
    """Turns the rows of a side pass into a table that a journal takes."""
    positions = side_rows["row"].cast(pa.int32())
    return tables.results_in(side_rows).append_column("position", positions)


Task = TypeVar("Task", TaskRef, AuditedTask)


def for_each(work: Callable[[Task], Value], tasks: Iterable[Task], check: Check) -> list[Value]:
    def checked(task: Task) -> Value:
        check()
        return work(task)

    return in_parallel(checked, tasks, _TASKS_AT_ONCE)


def _is_kept(records: pa.Table, ledger: Ledger, ref: TaskRef) -> np.ndarray:
    is_kept = dropping.kept(records, ledger.scope, ref.snapshot)
    return np.asarray(is_kept.to_numpy(zero_copy_only=False))
