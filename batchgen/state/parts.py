"""Reads and publishes parts. Each task has one Parquet file, under the task's fixed name."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from batchgen.errors import StorageError
from batchgen.records import CUT_BY_CONTEXT, Status
from batchgen.state import tables, upgrade
from batchgen.state.documents import Scope
from batchgen.state.output import Output
from batchgen.state.tally import Example, PartInfo, Tally
from batchgen.storage.base import Entry

_INFO_KEY = b"batchgen"
# Enough for any footer: examples are cut short, and long columns have no statistics.
_FOOTER_BYTES = 128 << 10
_SHORT_COLUMNS = ["status", "finish_reason", "error_code", "round", "model", "source"]
_ROW_GROUP_BYTES = 16 << 20
_HELD_BYTES = 64 << 20
_UNKNOWN_ROW_BYTES = 16 << 10


def list_parts(output: Output) -> dict[str, Entry]:
    start, end = output.part_url("*").rsplit("*", 1)
    return {
        entry.url[len(start) : -len(end)]: entry
        for entry in output.storage.files(output.results)
        if entry.url.startswith(start) and entry.url.endswith(end)
    }


def read_info(output: Output, entry: Entry) -> PartInfo:
    tail = output.storage.read(entry.url, max(0, entry.size - _FOOTER_BYTES), entry.size)
    try:
        stored = pq.read_metadata(pa.BufferReader(tail or b"")).metadata[_INFO_KEY]
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        current = output.storage.stat(entry.url)
        if current and current.version != entry.version:
            return read_info(output, current)
        raise _damaged(entry.url) from error
    return replace(msgspec.json.decode(stored, type=PartInfo), version=entry.version)


def read_rows(output: Output, task: str, columns: list[str] | None = None) -> pa.Table:
    url = output.part_url(task)
    with explaining_damage(url):
        file = pq.ParquetFile(pa.BufferReader(output.storage.read(url) or b""))
        rows = file.read(columns, use_threads=False).replace_schema_metadata()
    return upgrade.result_rows(rows, columns or tables.RESULT_SCHEMA.names)


def stored_schema(output: Output) -> pa.Schema:
    """Returns the columns that the job's parts have, as any other program sees them."""
    return tables.result_schema(output.require_job().has_scores)


def at_once(infos: Iterable[PartInfo]) -> int:
    """Returns how many of these parts to hold at a time."""
    sizes = (info.size or info.tally.records * _UNKNOWN_ROW_BYTES for info in infos)
    return max(1, min(16, _HELD_BYTES // max(1, max(sizes, default=0))))


@contextmanager
def explaining_damage(url: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise _damaged(url) from error


def publish(
    output: Output, task: str, rows: pa.Table, scope: Scope, round_: int, over: PartInfo | None
) -> PartInfo:
    """Create the part, or swap it for the one `over`. Returns what is stored, whoever won."""
    history = (over.lineage, over.removed) if over else (uuid.uuid4().hex[:12], b"")
    rows = rows.select(tables.result_schema(scope.has_scores).names)
    rows = rows.sort_by([("source", "ascending"), ("row", "ascending")])
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        rows.schema,
        compression="zstd",
        use_dictionary=_SHORT_COLUMNS,
        write_statistics=[*_SHORT_COLUMNS, "row", "finished_at"],
    ) as writer:
        # The writer takes several times a row group's size.
        writer.write_table(rows, max(1, rows.num_rows * _ROW_GROUP_BYTES // max(1, rows.nbytes)))
        info = PartInfo(scope.snapshot, round_, tally_of(rows), rows.nbytes, *history)
        writer.add_key_value_metadata({_INFO_KEY: msgspec.json.encode(info)})
    url, data = output.part_url(task), sink.getvalue().to_pybytes()
    if over is None:
        output.storage.create(url, data)
    else:
        output.storage.replace(url, data, over.version)
    if (entry := output.storage.stat(url)) is None:
        raise StorageError(f"{url} is missing just after it was written.")
    return read_info(output, entry)


def keys_of(rows: pa.Table) -> list[tuple[str, int]]:
    return list(zip(rows["source"].to_pylist(), rows["row"].to_pylist(), strict=True))


def is_status(rows: pa.Table, status: Status) -> pa.ChunkedArray:
    return pc.equal(rows["status"], status.value)


def is_truncated(rows: pa.Table) -> pa.ChunkedArray:
    return pc.and_(is_status(rows, Status.OK), _was_cut(rows))


def _was_cut(rows: pa.Table) -> pa.ChunkedArray:
    """With `max_tokens: 0`, no answer was asked for."""
    wrote_some = pc.not_equal(rows["completion_tokens"], 0).fill_null(True)
    return pc.and_(pc.equal(rows["finish_reason"], "length").fill_null(False), wrote_some)


def is_refused(rows: pa.Table) -> pa.ChunkedArray:
    return pc.and_(is_status(rows, Status.INVALID), pc.greater(rows["attempts"], 0))


def tally_of(rows: pa.Table) -> Tally:
    def total(values: pa.ChunkedArray) -> int:
        return int(pc.sum(values).as_py() or 0)

    paid_for = pc.invert(rows["deduplicated"])
    tally = Tally(
        ok=total(is_status(rows, Status.OK)),
        invalid=total(is_status(rows, Status.INVALID)),
        failed=total(is_status(rows, Status.FAILED)),
        truncated=total(is_truncated(rows)),
        refused=total(is_refused(rows)),
        deduplicated=total(rows["deduplicated"]),
        prompt_tokens=total(rows["prompt_tokens"].filter(paid_for)),
        completion_tokens=total(rows["completion_tokens"].filter(paid_for)),
        cached_tokens=total(rows["cached_tokens"].filter(paid_for)),
    )
    columns = ["status", "error_message", "completion_tokens", "deduplicated"]
    cut = rows.select(columns).filter(_was_cut(rows))
    if cut.num_rows:
        by_context = pc.ends_with(cut["error_message"], CUT_BY_CONTEXT).fill_null(False)
        context, limit = cut.filter(by_context), cut.filter(pc.invert(by_context))
        tally.cut_by_context = total(is_status(context, Status.OK))
        tally.failed_by_context = context.num_rows - tally.cut_by_context
        tally.failed_by_limit = total(is_status(limit, Status.FAILED))
        tally.longest_cut = pc.max(limit["completion_tokens"]).as_py() or 0
        tally.cut_tokens = total(
            limit.filter(pc.invert(limit["deduplicated"]))["completion_tokens"]
        )
    errors = rows.select(["error_code", "id", "source", "row", "error_message"])
    for row in errors.filter(rows["error_code"].is_valid()).to_pylist():
        code = row["error_code"]
        tally.errors[code] = tally.errors.get(code, 0) + 1
        if code not in tally.examples:
            message = row["error_message"][:300]
            tally.examples[code] = Example(row["id"][:200], row["source"], row["row"], message)
    return tally


def _damaged(url: str) -> StorageError:
    return StorageError(
        f"{url} is not a part that batchgen can read. "
        "Delete it and submit the job again, to make its rows anew."
    )
