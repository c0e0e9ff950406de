"""Says which records have failed and where they are, when a job ends."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from batchgen.cascade.audit import samples_so_far
from batchgen.errors import BatchgenError, LimitError, listed
from batchgen.render.windows import read_windows
from batchgen.results.summary import Summary
from batchgen.sources.registry import named_format
from batchgen.spec.job import Job
from batchgen.state import journal, parts
from batchgen.state.documents import Cursor
from batchgen.state.ledger import FileState, Ledger
from batchgen.state.output import Output
from batchgen.state.tally import Tally


def journalled_failures(output: Output, ledger: Ledger) -> Tally:
    """Counts the failed records that are in no part yet."""
    failures = {}  # by the task's name
    for task, answers, _ in samples_so_far(output, ledger):
        failures[task.name] = _failures_in(journal.as_rows(output, task, answers))
    unpublished = ledger.pending.keys() - ledger.parts.keys()
    for name in unpublished.intersection(journal.tasks_in(output)):
        failures[name] = _failures_in(journal.rows_in(output, ledger.pending[name]))
    return Tally.sum(failures.values())


def _failures_in(rows: pa.Table) -> Tally:
    return parts.tally_of(rows.filter(rows["error_code"].is_valid()))


def discarded_errors(ledger: Ledger) -> list[str]:
    """Returns a warning if the latest retry failed on rows that were `ok`, and so still are."""
    in_round = [part for part in ledger.parts.values() if part.round == len(ledger.rounds)]
    discarded = Tally.sum(part.discarded for part in in_round if part.discarded)
    if not discarded.records:
        return []
    return [
        f"The retry failed on {discarded.records:,} rows, which keep their earlier answers.\n"
        f"{listed(_causes(discarded))}"
    ]


def name_causes(error: LimitError, tally: Tally) -> None:
    """Lists the error codes under the first line of the message, the commonest first."""
    first_line, _, advice = str(error).partition("\n")
    sections = [first_line, listed(_causes(tally)), advice]
    error.args = ("\n".join(section for section in sections if section),)


def _causes(tally: Tally) -> list[str]:
    causes = []
    for code, count in Counter(tally.errors).most_common():
        example = " ".join(tally.examples[code].message.split())
        causes.append(f"{count:,} {code}, such as: {example}")
    return causes


def add_sheet_rows(summary: Summary, job: Job, ledger: Ledger) -> None:
    """Gives each example from a workbook the number that its row has in the sheet.

    A result has only its record's position, which skips titles, headers and blank rows. So the
    workbook is read again.
    """
    examples = summary.error_examples
    sources = {example.source for example in examples.values()}
    workbooks = {url for url in sources if _is_workbook(url, job)}
    if not workbooks:
        return
    for state in ledger.files():
        if state.file.url not in workbooks:
            continue
        rows = {code: item.row for code, item in examples.items() if item.source == state.file.url}
        sheet_rows = _sheet_rows(job, state, set(rows.values()))
        for code, row in rows.items():
            if row in sheet_rows:
                examples[code] = replace(examples[code], sheet_row=sheet_rows[row])


def _is_workbook(url: str, job: Job) -> bool:
    if job.input.format == "auto":
        return named_format(url) == "xlsx"
    return job.input.format == "xlsx"


def _sheet_rows(job: Job, state: FileState, rows: set[int]) -> dict[int, int]:
    """Finds none if the file has changed or cannot be read, which is no reason to fail the job."""
    sheet_rows = {}
    with suppress(BatchgenError):
        for window in read_windows(job, [state.file], Cursor(), rules=state.snapshot.rules):
            for record, line in zip(window.all_records(), window.lines.get(0, ()), strict=True):
                if record.row in rows:
                    sheet_rows[record.row] = line
            if len(sheet_rows) == len(rows):
                break
    return sheet_rows
