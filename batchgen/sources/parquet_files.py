"""Reads Parquet, a few thousand rows at a time."""

import base64
import datetime
import decimal
import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import UnreadableFileError
from batchgen.jsontext import WrittenFloat
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.state.documents import Cursor

_BATCH_BYTES = 8 << 20


class Parquet(Source):
    extensions = ("parquet", "pq")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not file.head:
            return iter(())
        if not file.stream.seekable():
            raise UnreadableFileError("Parquet cannot be read inside an archive. Unpack it")
        return _read(file.stream, start.row)


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def _read(stream: BinaryIO, first_row: int) -> Iterator[RawRecord]:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    row = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if row + group.num_rows <= first_row or not group.num_rows:
            row += group.num_rows
            continue
        size = max(1, group.total_byte_size // group.num_rows)
        batch_rows = max(1, min(2048, _BATCH_BYTES // size))
        for batch in file.iter_batches(batch_rows, [index], use_threads=False):
            skip = min(batch.num_rows, max(0, first_row - row))
            row += skip
            size = batch.nbytes // batch.num_rows
            columns = [_values(column) for column in batch.slice(skip).columns]
            names = itertools.repeat(batch.schema.names)
            for fields in map(zip, names, zip(*columns, strict=True)):
                row += 1
                yield RawRecord(dict(fields), None, row, size)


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
