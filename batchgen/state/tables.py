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
_RESULT = pa.schema([RESULT_SCHEMA.field(name) for name in Result.__struct_fields__])
_OWN_TYPES = {"kind": pa.string(), "body": pa.binary()}
_RECORD = pa.schema(
    (name, _OWN_TYPES.get(name) or RESULT_SCHEMA.field(name).type)
    for name in Record.__struct_fields__
)


def result_schema(has_scores: bool) -> pa.Schema:
    return RESULT_SCHEMA if has_scores else _WITHOUT_SCORES


def task_table(requests: Sequence[Sequence[Record]]) -> pa.Table:
    """Lists a task's records in sending order. Identical requests share a `unit` number."""
    table = _table([record for records in requests for record in records], _RECORD)
    numbers = [number for number, records in enumerate(requests) for _ in records]
    return table.append_column("unit", pa.array(numbers, pa.int32()))


def results_table(results: Sequence[Result]) -> pa.Table:
    return _table(results, _RESULT)


def results_of(table: pa.Table) -> list[Result]:
    def values(name: str) -> Sequence[Any]:
        if name == "embedding":  # as lists, vectors would take eight times the memory
            return list(table[name].to_numpy())
        column = table[name].cast(pa.int64()) if name == "finished_at" else table[name]
        return list(column.to_pylist())

    return [Result(*row) for row in zip(*map(values, _RESULT.names), strict=True)]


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


def _array(values: tuple[Any, ...], kind: pa.DataType) -> pa.Array:
    """Most columns of most jobs are empty, and Arrow is slow to find that out."""
    if values[0] is None:
        if pa.types.is_list(kind):  # `count` would compare each NumPy vector with None
            is_empty = not any(map(operator.is_not, values, itertools.repeat(None)))
        else:
            is_empty = values.count(None) == len(values)
        if is_empty:
            return pa.nulls(len(values), kind)
    return pa.array(values, kind)
