"""Puts the sample's answers, and the cheap labels that the cut allows, into the tasks' journals.

From there on the job is an ordinary one: the main model answers whatever a journal lacks.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchgen.cascade import promise
from batchgen.cascade.audit import AuditedTask, Check, for_each, samples_so_far
from batchgen.cascade.guesses import SURENESS, read_guesses
from batchgen.records import Status
from batchgen.replica.tasks import read_records
from batchgen.state import media_versions, parts, tables
from batchgen.state.cascade import (
    Answered,
    Cut,
    Labelling,
    cheap_folder,
    sample_folder,
)
from batchgen.state.journal import Journal, Notes
from batchgen.state.ledger import Ledger
from batchgen.state.media_versions import TaskFiles
from batchgen.state.output import Output
from batchgen.state.tally import Tally


class _TaskLabelling(NamedTuple):
    answered: Answered
    spared_requests: int
    sample: Tally


def fill_journals(output: Output, cut: Cut, tasks: list[AuditedTask], check: Check) -> Labelling:
    done = for_each(lambda task: _fill_journal(output, cut, task), tasks, check)
    sample = Tally.sum(task.sample for task in done)
    spared = sum(task.spared_requests for task in done)
    spared_for_each_sent = spared / max(1, sample.records - sample.deduplicated)
    return Labelling(
        number=cut.number,
        tasks={task.ref.name: own.answered for task, own in zip(tasks, done, strict=True)},
        saved_prompt_tokens=round(sample.prompt_tokens * spared_for_each_sent),
        saved_completion_tokens=round(sample.completion_tokens * spared_for_each_sent),
    )


def save_sample_answers(output: Output, ledger: Ledger) -> None:
    """Copies the open audits' answers to the job's own journals, where a sync can keep them."""
    for task, answers, files in samples_so_far(output, ledger):
        Journal(output, task.name, 0).append_table(answers, Notes(), files=files)


def _fill_journal(output: Output, cut: Cut, task: AuditedTask) -> _TaskLabelling:
    """Identical requests, which share a number in `unit`, are all answered by the same model."""
    draw = task.draw()
    units = read_records(output, task.ref)["unit"].to_numpy()
    sample = task.sample_answers(output)
    copies = _copies_for_duplicates(sample, units, draw.is_member & ~draw.is_sampled)
    answers = [sample, copies]

    is_cheap = np.zeros(task.ref.records, bool)
    if cut.why_not is None:
        guesses = read_guesses(output, task)
        positions = guesses["position"].to_numpy()
        scores = guesses[SURENESS].to_numpy()
        is_cheap[positions] = promise.is_before(cut, scores, draw.tiebreaks[positions])
        is_cheap &= draw.is_member & ~draw.is_sampled
        is_cheap &= ~np.isin(units, units[draw.is_member & ~is_cheap])
        answers.append(guesses.filter(is_cheap[positions]).drop_columns(SURENESS))

    table = pa.concat_tables(answers)
    if table.num_rows:
        files = _media_versions(output, task)
        Journal(output, task.ref.name, 0).append_table(table, Notes(), files=files)
    tally = Tally()
    tally.count(tables.results_of(sample))
    tally.deduplicated = int(sample["deduplicated"].to_numpy().sum())
    answered = Answered(main=tally.ok + copies.num_rows, cheap=int(is_cheap.sum()))
    return _TaskLabelling(answered, len(np.unique(units[is_cheap])), tally)


def _copies_for_duplicates(sample: pa.Table, units: np.ndarray, is_open: np.ndarray) -> pa.Table:
    """Returns a sampled record's answer for each open record that has the same request."""
    answered = sample.filter(parts.is_status(sample, Status.OK))
    index_by_unit = np.full(units.max() + 1, -1)
    index_by_unit[units[answered["position"].to_numpy()]] = np.arange(answered.num_rows)
    positions = np.flatnonzero(is_open & (index_by_unit[units] >= 0))
    copies = answered.take(index_by_unit[units[positions]])
    return tables.with_columns(copies, {"position": pa.array(positions), "deduplicated": True})


def _media_versions(output: Output, task: AuditedTask) -> TaskFiles:
    """Returns the versions of the images that either model has seen, which a sync compares."""
    files: TaskFiles = {}
    for folder in (cheap_folder, sample_folder):
        side_output = output.of_side_pass(folder(output, task.audit.number))
        files |= media_versions.load(side_output, task.ref.name, 0)
    return files
