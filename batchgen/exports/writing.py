"""Writes a job's rows as one file in input order, or as a folder of Parquet files."""

import csv
import functools
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.exports.chats import IS_CUT, Chats
from batchgen.exports.columns import Columns, declared_types
from batchgen.exports.rows import Choice, Chooser
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import reading
from batchgen.results.answer_types import answer_properties
from batchgen.results.destination import Destination
from batchgen.sources.registry import named_format
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import resolve
from batchgen.state import parts
from batchgen.state.documents import JobState
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_FORMATS = ("jsonl", "csv", "parquet", "openai", "chat")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
_ROW_GROUP_BYTES = 32 << 20


def export(
    spec: OutputSpec,
    destination: str,
    format_: str | None = None,
    statuses: Collection[str] = (),
    choice: Choice | None = None,
    turns: tuple[str | None, str | None] = (None, None),
    *,
    source: InputSpec | None = None,
    overwrite: bool = False,
    partial: bool = False,
    allow_cut: bool = False,
    tell: Callable[[str], None] = warnings.warn,
) -> int:
    """Returns the number of rows written. `turns` are templates for a chat's prompt and answer.

    `source` is the job file's input, if that is known. `tell` hears of rows that are left out.
    """
    output = Output.open(spec)
    state = output.require_job()
    url = resolve(destination, Path.cwd())
    is_folder = destination.endswith("/") or Path(url).is_dir()
    format_ = format_ or ("parquet" if is_folder else named_format(url))
    _check_options(destination, format_, is_folder, statuses, any(turns))
    is_chat = format_ == "chat"
    statuses = statuses or ["ok"] * is_chat
    ledger = Ledger(output)
    if not (partial or ledger.is_finished()):
        raise UsageError(
            f"The job in {output.url} is not finished, so an export would lack rows.\n"
            "Nothing was written. Submit it again or `batchgen wait` for it, or pass --partial to "
            "export the rows that it has."
        )
    place = Destination(spec, ledger, url, source, is_folder=is_folder, overwrite=overwrite)
    written, choice = 0, choice or Choice()
    columns = _columns(spec, state, ledger, format_, choice)
    chats = Chats(state, columns, *turns, allow_cut=allow_cut)
    chooser = Chooser(choice, columns, chats.admits if is_chat else None)
    in_order = functools.partial(reading.in_input_order, output, ledger, columns.stored)

    def with_status(rows: pa.Table) -> pa.Table:
        rows = rows.append_column(IS_CUT, parts.is_truncated(rows)) if is_chat else rows
        return rows.filter(pc.is_in(rows["status"], pa.array(list(statuses)))) if statuses else rows

    def chosen(rows: pa.Table) -> pa.Table:
        nonlocal written
        rows = chooser(with_status(rows))
        written += rows.num_rows
        return rows

    if is_folder:
        chooser.rank(lambda: map(with_status, reading.in_any_order(output, ledger, columns.stored)))
        for name, rows in reading.by_part(output, ledger, columns.stored):
            with place.file(place.parts[name]) as file:
                _write_parquet(file, map(chosen, rows), columns)
    else:
        with place.file(url, sum(part.size for part in ledger.parts.values())) as file:
            chooser.rank(lambda: map(with_status, in_order()))
            ordered = map(chosen, in_order(with_requests=is_chat and not turns[0]))
            if format_ == "openai":
                _write_lines(file, ordered, lambda rows: map(_batch_line, rows.to_pylist()))
            elif format_ in ("jsonl", "chat"):
                _write_lines(file, ordered, chats.lines if is_chat else columns.rows)
            else:
                (_write_csv if format_ == "csv" else _write_parquet)(file, ordered, columns)
            if chats.left_out and not written:
                raise UsageError(f"No chat is left, so nothing was written.\n{chats.left_out}")
    place.finish()
    if chats.left_out:
        tell(chats.left_out)
    return written


def _columns(
    spec: OutputSpec, state: JobState, ledger: Ledger, format_: str | None, choice: Choice
) -> Columns:
    output, is_typed = Output.open(spec), format_ == "parquet"
    seen = ["input", "score"]
    seen += ["status", "text"] * bool(is_typed and answer_properties(state.settings))
    # Batch lines have no columns of their own, so they can be written whatever the fields are.
    needs_columns = format_ != "openai" or choice != Choice()
    every_row = reading.in_any_order(output, ledger, seen) if needs_columns else ()
    files = [known.file for known in ledger.files()]
    declared = declared_types(output, files, spec.storage_options) if is_typed else {}
    return Columns(state, every_row, declared, bool(ledger.origins))


def _check_options(
    destination: str,
    format_: str | None,
    is_folder: bool,
    statuses: Collection[str],
    has_turns: bool,
) -> None:
    if format_ not in (("parquet",) if is_folder else _FORMATS):
        raise UsageError(
            f"Cannot tell how to write {destination}. Name a .jsonl, .csv or .parquet file, or "
            "pass --format; a folder takes Parquet only."
        )
    if destination.endswith((".zst", ".zstd", ".bz2", ".gzip")):
        raise UsageError(f"Cannot compress {destination}. End its name in .gz.")
    if unknown := set(statuses) - set(Status):
        raise UsageError(f"`{min(unknown)}` is not a status. Use ok, invalid or failed.")
    if has_turns and format_ != "chat":
        raise UsageError("--prompt and --answer need --format chat.")
    if format_ == "chat" and set(statuses) - {"ok"}:
        raise UsageError("--format chat writes only rows that are ok. Leave --status out.")


def _write_lines(
    file: IO[bytes], tables: Iterable[pa.Table], lines: Callable[[pa.Table], Iterable[JsonObject]]
) -> None:
    for rows in tables:
        for line in lines(rows):
            text = jsontext.encode(line)
            # Readers that use str.splitlines would break a line at these.
            for char in "\x85\u2028\u2029":
                text = text.replace(char.encode(), b"\\u%04x" % ord(char))
            file.write(text + b"\n")


def _write_csv(file: IO[bytes], tables: Iterable[pa.Table], columns: Columns) -> None:
    # The byte-order mark tells Excel that this is UTF-8. `response` would overflow its cells.
    names = [name for name in columns.schema.names if name != "response"]
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))
    for rows in tables:
        writer.writerows([_cell(row[name]) for name in names] for row in columns.rows(rows))
    text.detach()


def _cell(value: Any) -> str:
    text = "" if value is None else jsontext.as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(file: IO[bytes], tables: Iterable[pa.Table], columns: Columns) -> None:
    with pq.ParquetWriter(file, columns.schema, compression="zstd") as writer:
        held: list[pa.Table] = []
        size = 0
        for rows in tables:
            held.append(columns.table(rows))
            if (size := size + held[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0
        if held:
            writer.write_table(pa.concat_tables(held))


def _batch_line(row: JsonObject) -> JsonObject:
    identity = hashlib.sha256(f"{row['source']}:{row['row']}".encode()).hexdigest()[:24]
    line = {"id": f"batch_req_{identity}", "custom_id": row["id"], "response": None, "error": None}
    if row["status"] != "ok":
        return line | {"error": {"code": row["error_code"], "message": row["error_message"]}}
    body = jsontext.parse(row["response"])
    if row["embedding"] is not None:
        body["data"][0]["embedding"] = row["embedding"]
    return line | {"response": {"status_code": 200, "request_id": f"req_{identity}", "body": body}}
