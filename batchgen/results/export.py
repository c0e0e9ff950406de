"""Writes a job's rows as one file in input order, or as a folder of Parquet files."""

import csv
import gzip
import hashlib
import io
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.results import reading
from batchgen.results.columns import Columns, declared_types
from batchgen.sources.registry import named_format
from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_inside, resolve
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA
from batchgen.storage.opening import storage_for
from batchgen.storage.space import explaining_full_scratch

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
_ROW_GROUP_BYTES = 32 << 20


def export(
    spec: OutputSpec, destination: str, format_: str | None = None, statuses: Collection[str] = ()
) -> int:
    """Returns the number of rows written."""
    output = Output.open(spec)
    state = output.require_job()
    url = resolve(destination, Path.cwd())
    is_folder = destination.endswith("/") or Path(url).is_dir()
    format_ = format_ or ("parquet" if is_folder else named_format(url))
    if format_ not in (("parquet",) if is_folder else ("jsonl", "csv", "parquet", "openai")):
        raise UsageError(
            f"Cannot tell how to write {destination}. Name a .jsonl, .csv or .parquet file, or "
            "pass --format; a folder takes Parquet only."
        )
    if url.endswith((".zst", ".zstd", ".bz2", ".gzip")):
        raise UsageError(f"Cannot compress {destination}. End its name in .gz.")
    ledger = Ledger(output)
    files = [known.file for known in ledger.files()]
    check_destination(output, url, [file.url for file in files])
    written, size = 0, sum(part.size for part in ledger.parts.values())

    def chosen(rows: pa.Table) -> pa.Table:
        nonlocal written
        if statuses:
            rows = rows.filter(pc.is_in(rows["status"], pa.array(list(statuses))))
        written += rows.num_rows
        return rows

    ordered = map(chosen, reading.in_input_order(output, ledger, RESULT_SCHEMA.names))
    if format_ == "openai":
        with destination_file(url, spec, size) as file:
            _write_lines(file, ordered, lambda rows: map(_batch_line, rows.to_pylist()))
        return written
    inputs = reading.in_any_order(output, ledger, ["input"])
    texts = (text for rows in inputs for text in rows["input"].to_pylist())
    declared = declared_types(files, spec.storage_options) if format_ == "parquet" else {}
    columns = Columns(state, texts, declared)
    if is_folder:
        _check_folder(url, spec, ledger)
        for name, rows in reading.by_part(output, ledger, RESULT_SCHEMA.names):
            with destination_file(f"{url}/part-{name}.parquet", spec) as file:
                _write_parquet(file, map(chosen, rows), columns)
        return written
    with destination_file(url, spec, size) as file:
        if format_ == "jsonl":
            _write_lines(file, ordered, columns.rows)
        else:
            (_write_csv if format_ == "csv" else _write_parquet)(file, ordered, columns)
    return written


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
