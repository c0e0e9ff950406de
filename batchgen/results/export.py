"""Writes a job's rows as one file in input order, or as a folder of Parquet files."""

import csv
import gzip
import hashlib
import io
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import reading
from batchgen.results.chats import Chats
from batchgen.results.choosing import Choice, Chooser
from batchgen.results.columns import Columns, declared_types
from batchgen.sources.registry import named_format
from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_inside, resolve
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tables import result_schema
from batchgen.storage.opening import storage_for
from batchgen.storage.space import explaining_full_scratch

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
) -> int:
    """Returns the number of rows written. `turns` are templates for a chat's prompt and answer."""
    output = Output.open(spec)
    state = output.require_job()
    url = resolve(destination, Path.cwd())
    is_folder = destination.endswith("/") or Path(url).is_dir()
    format_ = format_ or ("parquet" if is_folder else named_format(url))
    _check_options(destination, format_, is_folder, statuses, any(turns))
    statuses = statuses or ["ok"] * (format_ == "chat")
    ledger = Ledger(output)
    files = [known.file for known in ledger.files()]
    check_destination(output, url, [file.url for file in files])
    if is_folder:
        _check_folder(url, spec, ledger)
    written, size = 0, sum(part.size for part in ledger.parts.values())
    names, choice = result_schema(ledger.scope.has_scores).names, choice or Choice()
    # Batch lines have no columns of their own, so they can be written whatever the fields are.
    needs_columns = format_ != "openai" or choice != Choice()
    seen = [name for name in ("input", "score") if name in names]
    every_row = reading.in_any_order(output, ledger, seen) if needs_columns else ()
    declared = declared_types(files, spec.storage_options) if format_ == "parquet" else {}
    columns = Columns(state, every_row, declared, bool(ledger.origins))
    chooser, chats = Chooser(choice, columns), Chats(state, columns, *turns)
    in_order = partial(reading.in_input_order, output, ledger, columns.stored)

    def with_status(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.is_in(rows["status"], pa.array(list(statuses)))) if statuses else rows

    def chosen(rows: pa.Table) -> pa.Table:
        nonlocal written
        rows = chooser(with_status(rows))
        written += rows.num_rows
        return rows

    if is_folder:
        chooser.rank(lambda: map(with_status, reading.in_any_order(output, ledger, columns.stored)))
        for name, rows in reading.by_part(output, ledger, columns.stored):
            with destination_file(f"{url}/part-{name}.parquet", spec) as file:
                _write_parquet(file, map(chosen, rows), columns)
        return written
    with destination_file(url, spec, size) as file:
        chooser.rank(lambda: map(with_status, in_order()))
        ordered = map(chosen, in_order(with_requests=format_ == "chat" and not turns[0]))
        if format_ == "openai":
            _write_lines(file, ordered, lambda rows: map(_batch_line, rows.to_pylist()))
        elif format_ in ("jsonl", "chat"):
            _write_lines(file, ordered, columns.rows if format_ == "jsonl" else chats.lines)
        else:
            (_write_csv if format_ == "csv" else _write_parquet)(file, ordered, columns)
    return written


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


def check_destination(output: Output, url: str, inputs: Collection[str]) -> None:
    own = (output.results, f"{output.url}/_state", output.summary, output.success)
    if url in inputs or url == output.url or any(is_inside(url, place) for place in own):
        raise UsageError(f"{url} belongs to the job's input or output. Choose another place.")


@contextmanager
def destination_file(url: str, spec: OutputSpec, size: int = 0) -> Iterator[IO[bytes]]:
    """The file appears whole, or not at all. `size` is that of its rows in memory, if known."""
    # Rows may be there twice: while they are sorted, and in the file.
    with (
        explaining_full_scratch(2 * size),
        tempfile.TemporaryDirectory(prefix="batchgen-") as folder,
    ):
        path = Path(folder) / "export"
        with gzip.open(path, "wb") if url.endswith(".gz") else path.open("wb") as file:
            yield cast(IO[bytes], file)
        storage_for(url, spec.storage_options).upload(path, url)


def _check_folder(url: str, spec: OutputSpec, ledger: Ledger) -> None:
    mine = {f"part-{name}.parquet" for name in ledger.parts}
    if others := set(storage_for(url, spec.storage_options).children(url)) - mine:
        raise UsageError(f"{url} holds other files, such as {min(others)}. Choose an empty folder.")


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
