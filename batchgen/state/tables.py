"""Defines the result schema, and the Arrow files that hold tasks and journal entries."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from batchgen.records import Record, Result

RESULT_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("status", pa.string()),
        ("text", pa.string()),
        ("texts", pa.list_(pa.string())),
        ("reasoning", pa.string()),
        ("finish_reason", pa.string()),
        ("embedding", pa.list_(pa.float32())),
        ("error_code", pa.string()),
        ("error_message", pa.string()),
        ("attempts", pa.int32()),
        ("prompt_tokens", pa.int64()),
        ("completion_tokens", pa.int64()),
        ("cached_tokens", pa.int64()),
        ("deduplicated", pa.bool_()),
        ("prompt_truncated", pa.bool_()),
        ("round", pa.int32()),
        ("model", pa.string()),
        ("response", pa.string()),
        ("input", pa.string()),
        ("source", pa.string()),
        ("row", pa.int64()),
        ("finished_at", pa.timestamp("us", tz="UTC")),
        ("score", pa.float64()),
        ("probabilities", pa.list_(pa.struct({"label": pa.string(), "probability": pa.float64()}))),
    ]
)
SCORE_COLUMNS = ("score", "probabilities")
_WITHOUT_SCORES = pa.schema([field for field in RESULT_SCHEMA if field.name not in SCORE_COLUMNS])

# These two schemas have a column for each field of `Result` and of `Record`, in the same order.
_RESULT = pa.schema([RESULT_SCHEMA.field(name) for name in Result.__struct_fields__])
_COLUMN_TYPES = {field.name: field.type for field in RESULT_SCHEMA}
_COLUMN_TYPES |= {"kind": pa.string(), "body": pa.binary(), "cheap_text": pa.string()}
_RECORD = pa.schema([(name, _COLUMN_TYPES[name]) for name in Record.__struct_fields__])


def result_schema(has_scores: bool) -> pa.Schema:
    return RESULT_SCHEMA if has_scores else _WITHOUT_SCORES


def task_table(requests: Sequence[Sequence[Record]]) -> pa.Table:
    """Lists a task's records in sending order. Duplicates share a `unit` number."""
    records = list(itertools.chain.from_iterable(requests))
    units = [unit for unit, duplicates in enumerate(requests) for _ in duplicates]
    return _table(records, _RECORD).append_column("unit", pa.array(units, pa.int32()))


def results_table(results: Sequence[Result]) -> pa.Table:
    return _table(results, _RESULT)


def results_in(rows: pa.Table) -> pa.Table:
    """Returns those columns of a part's rows that `results_table` has."""
    return rows.select(_RESULT.names).cast(_RESULT)


def results_of(table: pa.Table) -> list[Result]:
    columns = [_values_of(table, name) for name in _RESULT.names]
    return [Result(*row) for row in zip(*columns, strict=True)]


def _values_of(table: pa.Table, name: str) -> list[Any]:
    """Returns a column's values, as a `Result` holds them."""
    column = table[name]
    if name == "embedding":  # as lists, vectors would take eight times the memory
        return list(column.to_numpy())
    if name == "finished_at":
        column = column.cast(pa.int64())
    return list(column.to_pylist())


def with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """Replaces some columns. Each takes an Arrow array, or one value for all its rows."""
    for name, values in columns.items():
        field = table.schema.field(name)
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.repeat(pa.scalar(values, field.type), table.num_rows)
        table = table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))
    return table


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _table(rows: Sequence[msgspec.Struct], schema: pa.Schema) -> pa.Table:
    if not rows:
        return schema.empty_table()
    columns = zip(*map(msgspec.structs.astuple, rows), strict=True)
    arrays = list(map(_array, columns, schema.types))
    return pa.table(arrays, schema=schema)


def _array(values: tuple[Any, ...], type_: pa.DataType) -> pa.Array:
    # Most columns of most jobs are all null, and Arrow is slow to find that out.
    if values[0] is None and _are_all_none(values, type_):
        return pa.nulls(len(values), type_)
    return pa.array(values, type_)


def _are_all_none(values: tuple[Any, ...], type_: pa.DataType) -> bool:
    """Neither way runs any Python code for each value."""
    if pa.types.is_list(type_):  # `count` would compare a NumPy vector with None, item by item
        return all(map(operator.is_, values, itertools.repeat(None)))
    return values.count(None) == len(values)
