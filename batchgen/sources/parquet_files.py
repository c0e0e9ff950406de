"""Reads Parquet, and of its columns only those that the job needs."""

import base64
import datetime
import decimal
import itertools
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchgen.errors import UnreadableFileError
from batchgen.jsontext import JsonObject, WrittenFloat
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.state.documents import Cursor


class Parquet(Source):
    extensions = ("parquet", "pq")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not file.head:
            return iter(())
        if not file.stream.seekable():
            raise UnreadableFileError("Parquet cannot be read inside an archive. Unpack it")
        return _read(file, start.row)


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def _read(file: OpenFile, first_row: int) -> Iterator[RawRecord]:
    parquet, row = ParquetBatches(file.stream), 0
    needed = file.needs.fields_needed(parquet.names, file.file.url)
    for index in range(parquet.metadata.num_row_groups):
        group = parquet.metadata.row_group(index)
        if row + group.num_rows <= first_row:
            row += group.num_rows
            continue
        for batch in parquet.read(index, needed):
            skip = min(batch.num_rows, max(0, first_row - row))
            size = max(batch.nbytes // batch.num_rows, group.total_byte_size // group.num_rows)
            for line, fields in enumerate(_rows(batch.slice(skip), parquet.names), row + skip + 1):
                yield RawRecord(fields, None, line, size)
            row += batch.num_rows


def _rows(batch: pa.RecordBatch, names: list[str]) -> Iterator[JsonObject]:
    """Columns that were not read are null, so that a message can still name them."""
    read = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [_values(read[name]) if name in read else [None] * batch.num_rows for name in names]
    return map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True)))


def _values(column: pa.Array) -> list[Any]:
    """Returns JSON values that print as the column's own type does."""
    kind = column.type
    if pa.types.is_float32(kind):  # 0.1, and not 0.10000000149
        texts = column.cast(pa.string()).to_pylist()
        return [None if text is None else _plain(float(text)) for text in texts]
    if pa.types.is_duration(kind):
        column = column.cast(pa.int64())
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):  # times that Python cannot hold
        return list(column.cast(pa.string()).to_pylist())
    simple = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)
    return values if simple else [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return _Binary(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return WrittenFloat(f"{value:f}")
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Binary(bytes):
    """Is Base64 in JSON. In a prompt it is text if it is UTF-8, as old writers store strings."""

    def __str__(self) -> str:
        try:
            return self.decode()
        except UnicodeDecodeError:
            return base64.b64encode(self).decode()
