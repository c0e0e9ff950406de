"""Chooses the rows of a retry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.errors import UsageError
from batchgen.exports.rows import RowChoice, RowChooser
from batchgen.exports.writing import columns_for_expressions
from batchgen.render.condition import Condition
from batchgen.results import reading
from batchgen.results.ancestry import StoredJob
from batchgen.run.past_answers import records_of
from batchgen.spec.job import Job
from batchgen.spec.params import round_params
from batchgen.state import bitmaps, parts
from batchgen.state.documents import Round, Selection, TaskRef, snapshot_of
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output


@dataclass
class ChosenRows:
    counts: dict[str, int] = field(default_factory=dict)  # by the name of their task
    positions: dict[str, bytes] = field(default_factory=dict)  # as in `Round`
    # These two were chosen too, and cannot be run.
    cleaned: int = 0
    never_sent: int = 0

    def problems(self) -> list[str]:
        problems = []
        if self.cleaned:
            problems.append(
                f"{self.cleaned:,} rows cannot be retried: `batchgen clean` removed their requests."
            )
        if self.never_sent:
            problems.append(
                f"{self.never_sent:,} rows cannot be retried: no request could be made of their "
                "records. Mend the input, and submit the job with --sync-input."
            )
        return problems


def selection_for(
    *, truncated: bool, invalid: bool, where: str | None, fresh: bool, params: Mapping[str, Any]
) -> Selection:
    """Raises UsageError for options that do not go together, or for a broken expression."""
    if where is not None:
        Condition(where, "--where")
        if truncated or invalid:
            raise UsageError(
                "--where chooses the rows by itself, so it takes neither --truncated nor "
                "--invalid.\nWrite them into it, as in: finish_reason == 'length' or "
                "status == 'invalid'. For a program's cut replies, add --fresh."
            )
    return Selection(truncated, invalid, round_params(params), where, fresh)


def choose_rows(
    job: Job, output: Output, ledger: Ledger, selection: Selection, check: Callable[[], None]
) -> ChosenRows:
    if selection.where:
        return _rows_where(job, output, ledger, selection.where, check)
    chosen = ChosenRows()
    last_cleaned = output.cleaned_snapshots()
    for name, part in ledger.parts.items():
        count = part.tally.selected_by(selection)
        if snapshot_of(name) <= last_cleaned:
            chosen.cleaned += count
        elif count:
            chosen.counts[name] = count
    return chosen


def next_round(job: Job, ledger: Ledger, selection: Selection, chosen: ChosenRows) -> Round:
    return Round(
        number=len(ledger.rounds) + 1,
        selection=selection,
        tasks=chosen.counts,
        created_at=datetime.now(UTC).isoformat(),
        positions=chosen.positions,
        code=job.request.program_digest,
    )


def resumes_latest_round(job: Job, output: Output, ledger: Ledger, selection: Selection) -> bool:
    """Tells whether this is the same command again, after a run of it that did not end."""
    if not ledger.rounds:
        return False
    latest = ledger.rounds[-1]
    if latest.selection != selection or latest.code not in (None, job.request.program_digest):
        return False
    if ledger.left_in_round():
        return True
    # Its rows may still match, though each has been run again. A kill must not pay for them twice.
    return bool(selection.where) and not output.storage.stat(_end_mark(output, latest))


def rows_given_up(ledger: Ledger, selection: Selection) -> int:
    """Another `--where` replaces an unfinished one, which may have been a costly slip."""
    earlier_where = ledger.rounds[-1].selection.where if ledger.rounds else None
    if earlier_where and selection.where and earlier_where != selection.where:
        return ledger.left_in_round()
    return 0


def mark_round_ended(output: Output, ledger: Ledger) -> None:
    if ledger.rounds and ledger.rounds[-1].selection.where:
        output.storage.create(_end_mark(output, ledger.rounds[-1]), b"")


def rows_by_earlier_code(output: Output, ledger: Ledger) -> int:
    """Counts the rows that the program finished before its code was last changed."""
    changed_at = output.require_job().code_changed_at
    if changed_at is None:
        return 0
    moment = pa.scalar(datetime.fromisoformat(changed_at), pa.timestamp("us", tz="UTC"))
    count = 0
    for rows in reading.in_any_order(output, ledger, ["finished_at", "attempts"]):
        is_earlier = pc.and_(pc.less(rows["finished_at"], moment), pc.greater(rows["attempts"], 0))
        count += rows.filter(is_earlier).num_rows
    return count


def _rows_where(
    job: Job, output: Output, ledger: Ledger, where: str, check: Callable[[], None]
) -> ChosenRows:
    stored = StoredJob(output, output.require_job(), ledger, earlier=[])
    columns = columns_for_expressions(job.output, stored)
    chooser = RowChooser(RowChoice(where), columns, stored)
    tasks = {task.name: task for task in ledger.tasks()}
    chosen = ChosenRows()
    for name, batches in reading.by_part(output, ledger, columns.stored_names):
        check()
        keys = {key for rows in batches for key in parts.keys_of(chooser.filter(rows))}
        if keys:
            _add_records(chosen, output, tasks[name], keys)
    return chosen


def _add_records(
    chosen: ChosenRows, output: Output, task: TaskRef, keys: set[tuple[str, int]]
) -> None:
    """Adds those of the task's records that have these keys, and a request to send."""
    records = records_of(output, task)
    is_chosen = np.array([key in keys for key in parts.keys_of(records)], bool)
    is_invalid = records["error_code"].is_valid().to_numpy()
    can_run = is_chosen & ~is_invalid & records["body"].is_valid().to_numpy()
    count = int(can_run.sum())
    never_sent = int((is_chosen & is_invalid).sum())
    chosen.never_sent += never_sent
    chosen.cleaned += len(keys) - count - never_sent
    if count:
        chosen.counts[task.name] = count
        chosen.positions[task.name] = bitmaps.packed(np.flatnonzero(can_run))


def _end_mark(output: Output, round_: Round) -> str:
    return f"{output.ended_rounds}/{round_.number:06}"
