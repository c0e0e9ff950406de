"""Writes a job's rows as one file in input order, or as a folder of Parquet files."""

import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.errors import UsageError
from batchgen.exports.column_types import declared_types
from batchgen.exports.columns import Columns
from batchgen.exports.delta_table import DeltaDestination
from batchgen.exports.earlier_steps import earlier_step_names
from batchgen.exports.formats.base import Format, FormatOptions
from batchgen.exports.formats.chat import Chats
from batchgen.exports.formats.csv import Csv
from batchgen.exports.formats.jsonl import JsonLines
from batchgen.exports.formats.openai import BatchLines
from batchgen.exports.formats.parquet import Parquet
from batchgen.exports.formats.xlsx import Xlsx
from batchgen.exports.originals import input_workbooks
from batchgen.exports.rows import RowChoice, RowChooser
from batchgen.records import Status
from batchgen.results import first_input, reading
from batchgen.results.ancestry import StoredJob, open_job
from batchgen.results.answer_types import answer_properties
from batchgen.results.destination import FileDestination, FolderDestination
from batchgen.results.status import stored_summary
from batchgen.sources.registry import named_format
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import resolve
from batchgen.storage.space import explaining_full_scratch

FORMATS: dict[str, type[Format]] = {
    "jsonl": JsonLines,
    "csv": Csv,
    "parquet": Parquet,
    "xlsx": Xlsx,
    "delta": Parquet,
    "openai": BatchLines,
    "chat": Chats,
}

_Destination = DeltaDestination | FolderDestination | FileDestination


def export(
    spec: OutputSpec,
    destination: str,
    format_: str | None = None,
    statuses: Collection[str] = (),
    choice: RowChoice | None = None,
    options: FormatOptions | None = None,
    *,
    source: InputSpec | None = None,
    overwrite: bool = False,
    partial: bool = False,
    tell: Callable[[str], None] = warnings.warn,
) -> int:
    """Returns the number of rows written.

    `source` is the job file's input, if that is known. `tell` is called with a note for the user
    if rows are left out.
    """
    choice = choice or RowChoice()
    options = options or FormatOptions()
    job = open_job(source, spec)
    url = resolve(destination, Path.cwd())
    is_delta = format_ == "delta"
    is_folder = not is_delta and (destination.endswith("/") or Path(url).is_dir())
    default_format = "parquet" if is_folder else named_format(url)
    format_class = _format_class(destination, format_ or default_format, is_folder)

    if unknown := set(statuses) - set(Status):
        raise UsageError(f"`{min(unknown)}` is not a status. Use ok, invalid or failed.")
    statuses = format_class.statuses_to_write(statuses)
    format_class.check_options(options)
    if options.columns and not format_class.has_columns:
        raise UsageError(f"--format {format_} has no columns to choose from. Leave --columns out.")
    if not (partial or job.ledger.is_finished()):
        raise UsageError(
            f"The job in {job.output.url} is not finished, so an export would lack rows.\n"
            "Nothing was written. Submit it again or `batchgen wait` for it, or pass --partial to "
            "export the rows that it has."
        )

    target: _Destination
    if is_delta:
        target = DeltaDestination(spec, job.ledger, url, source, overwrite=overwrite)
    elif is_folder:
        target = FolderDestination(spec, job.ledger, url, source, overwrite=overwrite)
    else:
        target = FileDestination(spec, job.ledger, url, source, overwrite=overwrite)

    has_choice = choice != RowChoice()
    if not (has_choice or statuses):  # so the number of rows is known already
        format_class.require_room(job.ledger.tally.records)
    columns = _find_columns(spec, job, format_class, has_choice)
    if options.columns:
        columns.choose(options.columns)
    writer = format_class(job.state, columns, options)
    if isinstance(writer, Xlsx):
        writer.workbooks = input_workbooks(spec, job.ledger, source)
    chooser = RowChooser(choice, columns, job, writer.accepts if writer.filters_rows else None)

    rows_written = _Export(job, writer, chooser, statuses).write_to(target)

    if writer.left_out_note:
        tell(writer.left_out_note)
    summary = stored_summary(job.output) if chooser.merges_equal_ids else None
    if summary and summary.records.repeated_ids:
        tell(
            f"{summary.records.repeated_ids:,} records repeat another's id, and --best kept one "
            "row for each id. To keep them apart, give --per a field in which they differ."
        )
    return rows_written


class _Export:
    """Reads a job's rows, filters them, and hands them to the writer."""

    def __init__(
        self, job: StoredJob, writer: Format, chooser: RowChooser, statuses: Collection[str]
    ) -> None:
        self._job = job
        self._writer = writer
        self._columns = writer.columns
        self._chooser = chooser
        self._statuses = statuses
        self._rows_written = 0

    def write_to(self, target: _Destination) -> int:
        """Returns the number of rows written."""
        size = sum(part.size for part in self._job.ledger.parts.values())
        # Rows may be in the temporary folder twice: while they are sorted, and in the export.
        with explaining_full_scratch(2 * size):
            self._chooser.find_best(self._prepare)
            if isinstance(target, DeltaDestination):
                self._write_table(target)
            elif isinstance(target, FolderDestination):
                self._write_folder(target)
            else:
                self._write_file(target)
        return self._rows_written

    def _write_table(self, target: DeltaDestination) -> None:
        batches = first_input.in_order(self._job, self._columns.stored_names)
        chosen = map(self._choose, batches)
        target.write(self._columns.schema, map(self._columns.table, chosen))

    def _write_folder(self, target: FolderDestination) -> None:
        parts = reading.by_part(self._job.output, self._job.ledger, self._columns.stored_names)
        with target.replacing():
            for name, batches in parts:
                with target.part(name) as file:
                    self._writer.write(file, map(self._choose, batches))

    def _write_file(self, target: FileDestination) -> None:
        batches = first_input.in_order(
            self._job, self._columns.stored_names, with_requests=self._writer.needs_requests
        )
        with target.file() as file:
            self._writer.write(file, map(self._choose, batches))
            note = self._writer.left_out_note
            if note and not self._rows_written:
                raise UsageError(f"No chat is left, so nothing was written.\n{note}")

    def _prepare(self, rows: pa.Table) -> pa.Table:
        """Adds the columns that the writer filters by, and applies `--status`."""
        rows = self._writer.add_filter_columns(rows)
        if not self._statuses:
            return rows
        return rows.filter(pc.is_in(rows["status"], pa.array(list(self._statuses))))

    def _choose(self, rows: pa.Table) -> pa.Table:
        rows = self._chooser.filter(self._prepare(rows))
        self._rows_written += rows.num_rows
        return rows


def _format_class(destination: str, name: str | None, is_folder: bool) -> type[Format]:
    if name not in FORMATS or (is_folder and name != "parquet"):
        raise UsageError(
            f"Cannot tell how to write {destination}. Name a .jsonl, .csv, .xlsx or .parquet file, "
            "or pass --format. A folder takes Parquet, or --format delta."
        )
    if name == "xlsx" and destination.endswith(".gz"):
        raise UsageError(f"A workbook is compressed already. Leave .gz out of {destination}.")
    if destination.endswith((".zst", ".zstd", ".bz2", ".gzip")):
        raise UsageError(f"Cannot compress {destination}. End its name in .gz.")
    return FORMATS[name]


def columns_for_expressions(spec: OutputSpec, job: StoredJob) -> Columns:
    """Returns the columns that `--where` sees, as in an export to JSON lines."""
    return _find_columns(spec, job, JsonLines, has_choice=True)


def _find_columns(
    spec: OutputSpec, job: StoredJob, format_class: type[Format], has_choice: bool
) -> Columns:
    """Reads no more of the rows than this format needs."""
    settings = job.state.settings
    to_read = ["input", "score", "error_code"]
    has_program = "request.program" in settings
    if has_program or (format_class.is_typed and answer_properties(settings)):
        to_read += ["status", "text"]

    all_rows: Iterable[pa.Table] = ()
    if format_class.needs_columns or has_choice:
        all_rows = reading.in_any_order(job.output, job.ledger, to_read)

    declared = {}
    if format_class.is_typed:
        files = [state.file for state in job.ledger.files()]
        declared = declared_types(job.output, files, spec.storage_options)
    return Columns(job.state, all_rows, declared, earlier_step_names(spec, job.ledger.snapshots))
