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
from batchgen.records import CUT_BY_CONTEXT, CUT_BY_LIMIT, Status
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
# These bound the parts that are in memory at the same time.
_MAX_PARTS_HELD = 16
_MAX_BYTES_HELD = 64 << 20
_ASSUMED_ROW_BYTES = 16 << 10  # for a part whose footer gives no size
_MAX_EXAMPLE_ID_CHARS = 200
_MAX_EXAMPLE_MESSAGE_CHARS = 300


def list_parts(output: Output) -> dict[str, Entry]:
    """Returns the published parts, by the names of their tasks."""
    prefix, suffix = output.part_url("*").rsplit("*", 1)
    return {
        entry.url.removeprefix(prefix).removesuffix(suffix): entry
        for entry in output.storage.files(output.results)
        if entry.url.startswith(prefix) and entry.url.endswith(suffix)
    }


def read_info(output: Output, entry: Entry) -> PartInfo:
    tail = output.storage.read(entry.url, max(0, entry.size - _FOOTER_BYTES), entry.size)
    try:
        stored = pq.read_metadata(pa.BufferReader(tail or b"")).metadata[_INFO_KEY]
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        current = output.storage.stat(entry.url)
        if current and current.version != entry.version:  # it was rewritten since it was listed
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
    """Returns how many of these parts to hold in memory at a time."""
    sizes = (info.size or info.tally.records * _ASSUMED_ROW_BYTES for info in infos)
    largest = max(sizes, default=0)
    fitting = _MAX_BYTES_HELD // max(1, largest)
    return max(1, min(_MAX_PARTS_HELD, fitting))


@contextmanager
def explaining_damage(url: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise _damaged(url) from error


def publish(
    output: Output,
    task: str,
    rows: pa.Table,
    scope: Scope,
    round_: int,
    over: PartInfo | None,
    discarded: Tally | None = None,
) -> PartInfo:
    """Creates the task's part, or replaces the version that `over` describes.

    Returns the info of the part that is then stored, which is another writer's if that one won.
    """
    data = _encode(rows, scope, round_, over, discarded)
    url = output.part_url(task)
    if over is None:
        output.storage.create(url, data)
    else:
        output.storage.replace(url, data, over.version)
    entry = output.storage.stat(url)
    if entry is None:
        raise StorageError(f"{url} is missing just after it was written.")
    return read_info(output, entry)


def _encode(
    rows: pa.Table, scope: Scope, round_: int, replaced: PartInfo | None, discarded: Tally | None
) -> bytes:
    """Returns the Parquet file of these rows, with their PartInfo in its footer."""
    rows = rows.select(tables.result_schema(scope.has_scores).names)
    rows = rows.sort_by([("source", "ascending"), ("row", "ascending")])
    # Row groups are kept small, because the writer needs several times their size in memory.
    rows_per_group = max(1, rows.num_rows * _ROW_GROUP_BYTES // max(1, rows.nbytes))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        rows.schema,
        compression="zstd",
        use_dictionary=_SHORT_COLUMNS,
        write_statistics=[*_SHORT_COLUMNS, "row", "finished_at"],
    ) as writer:
        writer.write_table(rows, rows_per_group)
        info = PartInfo(
            snapshot=scope.snapshot,
            round=round_,
            tally=tally_of(rows, scope.cheap_model),
            size=rows.nbytes,
            lineage=replaced.lineage if replaced else uuid.uuid4().hex[:12],
            removed=replaced.removed if replaced else b"",
            discarded=discarded,
        )
        writer.add_key_value_metadata({_INFO_KEY: msgspec.json.encode(info)})
    data: bytes = sink.getvalue().to_pybytes()
    return data


def keys_of(rows: pa.Table) -> list[tuple[str, int]]:
    """Returns each row's `source` and `row`, which identify its record."""
    return list(zip(rows["source"].to_pylist(), rows["row"].to_pylist(), strict=True))


def is_status(rows: pa.Table, status: Status) -> pa.ChunkedArray:
    return pc.equal(rows["status"], status.value)


def is_truncated(rows: pa.Table) -> pa.ChunkedArray:
    return pc.and_(is_status(rows, Status.OK), _was_cut(rows))


def _was_cut(rows: pa.Table) -> pa.ChunkedArray:
    # With `max_tokens: 0` no answer was asked for, so none was cut.
    has_tokens = pc.not_equal(rows["completion_tokens"], 0).fill_null(True)
    ended_on_length = pc.equal(rows["finish_reason"], "length").fill_null(False)
    return pc.and_(ended_on_length, has_tokens)


def is_refused(rows: pa.Table) -> pa.ChunkedArray:
    """Flags the rows that the engine called invalid. Other invalid rows were never sent."""
    return pc.and_(is_status(rows, Status.INVALID), pc.greater(rows["attempts"], 0))


def tally_of(rows: pa.Table, cheap_model: str | None = None) -> Tally:
    paid_for = pc.invert(rows["deduplicated"])
    tally = Tally(
        ok=_total(is_status(rows, Status.OK)),
        invalid=_total(is_status(rows, Status.INVALID)),
        failed=_total(is_status(rows, Status.FAILED)),
        truncated=_total(is_truncated(rows)),
        refused=_total(is_refused(rows)),
        deduplicated=_total(rows["deduplicated"]),
        prompt_tokens=_total(rows["prompt_tokens"].filter(paid_for)),
        completion_tokens=_total(rows["completion_tokens"].filter(paid_for)),
        cached_tokens=_total(rows["cached_tokens"].filter(paid_for)),
    )
    if cheap_model:
        tally.cheap = _total(pc.equal(rows["model"], cheap_model))
    _count_cut_answers(rows, tally)
    _count_errors(rows, tally)
    return tally


def _count_cut_answers(rows: pa.Table, tally: Tally) -> None:
    """Counts apart the answers that the context cut, and those that `max_tokens` cut."""
    columns = ["status", "error_message", "completion_tokens", "deduplicated"]
    cut = rows.select(columns).filter(_was_cut(rows))
    if not cut.num_rows:
        return
    # No column holds the cause, so this sentence is part of the stored format.
    is_by_context = pc.ends_with(cut["error_message"], CUT_BY_CONTEXT).fill_null(False)
    by_context = cut.filter(is_by_context)
    tally.cut_by_context = _total(is_status(by_context, Status.OK))
    tally.failed_by_context = by_context.num_rows - tally.cut_by_context

    by_limit = cut.filter(pc.invert(is_by_context))
    # An answer that had gone wrong before its cut would fail with any limit.
    needs_more_tokens = pc.ends_with(by_limit["error_message"], CUT_BY_LIMIT).fill_null(False)
    tally.failed_by_limit = _total(pc.and_(is_status(by_limit, Status.FAILED), needs_more_tokens))
    tally.longest_cut = pc.max(by_limit["completion_tokens"]).as_py() or 0
    paid_for = by_limit.filter(pc.invert(by_limit["deduplicated"]))
    tally.cut_tokens = _total(paid_for["completion_tokens"])


def _count_errors(rows: pa.Table, tally: Tally) -> None:
    """Counts the rows of each error code, and keeps the first as its example."""
    columns = ["error_code", "id", "source", "row", "error_message"]
    errors = rows.select(columns).filter(rows["error_code"].is_valid())
    for row in errors.to_pylist():
        code = row["error_code"]
        tally.errors[code] = tally.errors.get(code, 0) + 1
        if code not in tally.examples:
            tally.examples[code] = Example(
                id=row["id"][:_MAX_EXAMPLE_ID_CHARS],
                source=row["source"],
                row=row["row"],
                message=row["error_message"][:_MAX_EXAMPLE_MESSAGE_CHARS],
            )


def _total(values: pa.ChunkedArray) -> int:
    """Adds up numbers, or counts the flags that are true."""
    return int(pc.sum(values).as_py() or 0)


def _damaged(url: str) -> StorageError:
    return StorageError(
        f"{url} is not a part that batchgen can read. "
        "Delete it and submit the job again, to make its rows anew."
    )
