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
from batchgen.jsontext import JsonObject, Padded, WrittenFloat
from batchgen.sources.base import OpenFile, Quota, RawRecord, Source, pieces_between
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.state.documents import Cursor, Piece

# A reader decodes all of a row group that comes before its own rows.
_MOST_PIECES_OF_ROW_GROUP = 16
_SHORT_ROW_BYTES = 1024


class Parquet(Source):
    extensions = ("parquet", "pq")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not file.head:
            return iter(())
        if not file.stream.seekable():
            raise UnreadableFileError("Parquet cannot be read inside an archive. Unpack it")
        if file.piece:
            return itertools.islice(_read(file, start.row), file.piece.end - start.row)
        return _read(file, start.row)

    def split(self, file: OpenFile, count: int) -> list[Piece]:
        """Cuts between row groups, and within one that is larger than a piece should be."""
        if not file.stream.seekable():
            return []
        metadata = ParquetBatches(file.stream).metadata
        wanted, bounds, row = max(1, metadata.num_rows // count), [0], 0
        for index in range(metadata.num_row_groups):
            rows = metadata.row_group(index).num_rows
            if row - bounds[-1] >= wanted:
                bounds.append(row)
            cuts = min(_MOST_PIECES_OF_ROW_GROUP, rows // wanted)
            bounds += [row + rows * n // cuts for n in range(1, cuts)]
            row += rows
        return pieces_between([*bounds, row], "rows")

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return int(ParquetBatches(file.stream).metadata.num_rows)

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Takes rows from the starts of row groups all over the file, or from all of them."""
        if not file.stream.seekable():
            return
        parquet = ParquetBatches(file.stream)
        needed = file.needs.fields_needed(parquet.names, file.file.url)
        groups = [parquet.metadata.row_group(n) for n in range(parquet.metadata.num_row_groups)]
        firsts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        # Each row group costs a request and a page for each column, so few are read.
        chosen = quota.dice.sample(range(len(groups)), min(len(groups), quota.places // 16 + 1))
        rows = max(1, sum(groups[index].num_rows for index in chosen))
        # Arrow passes over short rows far faster than short lines are parsed.
        scan_bytes = quota.scan_bytes * max(1, _SHORT_ROW_BYTES / quota.record_bytes)
        share = min(1, scan_bytes / quota.record_bytes / rows)
        rate = quota.records / (share * rows)
        for index in chosen:
            row = firsts[index]
            for batch in parquet.read(index, needed):
                taken = batch.filter([quota.dice.random() < rate for _ in range(batch.num_rows)])
                for fields in _rows(taken, parquet.names):
                    yield row / firsts[-1], RawRecord(fields, None, 0, 0)
                if (row := row + batch.num_rows) - firsts[index] >= share * groups[index].num_rows:
                    break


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
        return Padded({str(key): _plain(item) for key, item in value.items()})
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
