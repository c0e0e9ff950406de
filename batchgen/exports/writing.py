"""Writes a job's rows as one file in input order, or as a folder of Parquet files."""

import functools
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.errors import UsageError
from batchgen.exports.columns import Columns, declared_types
from batchgen.exports.delta_table import DeltaDestination
from batchgen.exports.formats.base import Format, Options
from batchgen.exports.formats.chat import Chats
from batchgen.exports.formats.csv import Csv
from batchgen.exports.formats.jsonl import JsonLines
from batchgen.exports.formats.openai import BatchLines
from batchgen.exports.formats.parquet import Parquet
from batchgen.exports.formats.xlsx import Xlsx
from batchgen.exports.originals import input_workbooks
from batchgen.exports.rows import Choice, Chooser
from batchgen.exports.steps import earlier_steps
from batchgen.records import Status
from batchgen.results import first_input, reading
from batchgen.results.ancestry import open_job
from batchgen.results.answer_types import answer_properties
from batchgen.results.destination import FileDestination, FolderDestination
from batchgen.results.status import stored_summary
from batchgen.sources.registry import named_format
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import resolve
from batchgen.state.documents import JobState
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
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


def export(
    spec: OutputSpec,
    destination: str,
    format_: str | None = None,
    statuses: Collection[str] = (),
    choice: Choice | None = None,
    options: Options | None = None,
    *,
    source: InputSpec | None = None,
    overwrite: bool = False,
    partial: bool = False,
    tell: Callable[[str], None] = warnings.warn,
) -> int:
    """Returns the number of rows written.

    `source` is the job file's input, if that is known. `tell` hears of rows that are left out.
    """
    job = open_job(source, spec)
    output = job.output
    ledger = job.ledger
    url = resolve(destination, Path.cwd())
    is_folder = format_ != "delta" and (destination.endswith("/") or Path(url).is_dir())
    kind = _format_for(
        destination, format_ or ("parquet" if is_folder else named_format(url)), is_folder
    )
    if unknown := set(statuses) - set(Status):
        raise UsageError(f"`{min(unknown)}` is not a status. Use ok, invalid or failed.")
    statuses = kind.statuses(statuses, options := options or Options())
    if options.columns and not kind.has_columns:
        raise UsageError(f"--format {format_} has no columns to choose from. Leave --columns out.")
    if not (partial or ledger.is_finished()):
        raise UsageError(
            f"The job in {output.url} is not finished, so an export would lack rows.\n"
            "Nothing was written. Submit it again or `batchgen wait` for it, or pass --partial to "
            "export the rows that it has."
        )
    place: DeltaDestination | FolderDestination | FileDestination
    if format_ == "delta":
        place = DeltaDestination(spec, ledger, url, source, overwrite)
    elif is_folder:
        place = FolderDestination(spec, ledger, url, source, overwrite=overwrite)
    else:
        place = FileDestination(spec, ledger, url, source, overwrite=overwrite)
    written = 0
    choice = choice or Choice()
    if choice == Choice() and not statuses:
        kind.require_room(ledger.tally.records)
    columns = _columns(spec, job.state, ledger, kind, choice)
    if options.columns:
        columns.choose(options.columns)
    writer = kind(job.state, columns, options)
    if isinstance(writer, Xlsx):
        writer.workbooks = input_workbooks(spec, ledger, source)
    chooser = Chooser(choice, columns, job, writer.admits if writer.leaves_out else None)
    in_order = functools.partial(first_input.in_order, job, columns.stored)

    def with_status(rows: pa.Table) -> pa.Table:
        rows = writer.marked(rows)
        return rows.filter(pc.is_in(rows["status"], pa.array(list(statuses)))) if statuses else rows

    def chosen(rows: pa.Table) -> pa.Table:
        nonlocal written
        rows = chooser(with_status(rows))
        written += rows.num_rows
        return rows

    size = sum(part.size for part in ledger.parts.values())
    # Rows may be there twice: while they are sorted, and in the export.
    with explaining_full_scratch(2 * size):
        chooser.rank(with_status)
        if isinstance(place, DeltaDestination):
            place.write(columns.schema, map(columns.table, map(chosen, in_order())))
        elif isinstance(place, FolderDestination):
            with place.replacing():
                for name, rows in reading.by_part(output, ledger, columns.stored):
                    with place.part(name) as file:
                        writer.write(file, map(chosen, rows))
        else:
            with place.file() as file:
                writer.write(file, map(chosen, in_order(with_requests=writer.needs_requests)))
                if writer.left_out and not written:
                    raise UsageError(f"No chat is left, so nothing was written.\n{writer.left_out}")
    if writer.left_out:
        tell(writer.left_out)
    summary = stored_summary(output) if chooser.merges_equal_ids else None
    if summary and summary.records.repeated_ids:
        tell(
            f"{summary.records.repeated_ids:,} records repeat another's id, and --best kept one "
            "row for each id. To keep them apart, give --per a field in which they differ."
        )
    return written


def _columns(
    spec: OutputSpec, state: JobState, ledger: Ledger, kind: type[Format], choice: Choice
) -> Columns:
    output, is_typed = Output.open(spec), kind.is_typed
    seen = ["input", "score", "error_code"]
    has_program = "request.program" in state.settings
    seen += ["status", "text"] * bool(
        has_program or (is_typed and answer_properties(state.settings))
    )
    needs_columns = kind.needs_columns or choice != Choice()
    every_row = reading.in_any_order(output, ledger, seen) if needs_columns else ()
    files = [known.file for known in ledger.files()]
    declared = declared_types(output, files, spec.storage_options) if is_typed else {}
    return Columns(state, every_row, declared, earlier_steps(spec, ledger.snapshots))


def _format_for(destination: str, name: str | None, is_folder: bool) -> type[Format]:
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
