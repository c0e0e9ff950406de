"""Reads a Parquet file in batches that are of bounded size once they are decoded."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

BATCH_BYTES = 4 << 20
_MAX_ROWS = 1024
_NUMBER_BYTES = 8


class ParquetBatches:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._file = self._open()
        self.metadata = self._file.metadata
        self.schema = self._file.schema_arrow
        self.names: list[str] = self.schema.names

    def read(self, group: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yields the named columns of one row group."""
        if not self.metadata.row_group(group).num_rows:
            return
        rows = max(1, min(_MAX_ROWS, int(BATCH_BYTES / self._row_bytes(group, columns))))
        # Arrow takes a dot for a path, so `a.b` might bring a part of `a` with it.
        every = len(columns) == len(self.names)
        for batch in self._file.iter_batches(rows, [group], None if every else columns, False):
            batch = batch if every else batch.select(columns)
            step = max(1, batch.num_rows * BATCH_BYTES // max(BATCH_BYTES, batch.nbytes))
            yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))

    def _open(self, **options: Any) -> pq.ParquetFile:
        # In nanoseconds, Spark's INT96 times would wrap around beyond the year 2262.
        options["coerce_int96_timestamp_unit"] = "us"
        return pq.ParquetFile(self._stream, buffer_size=1 << 20, pre_buffer=False, **options)

    def _row_bytes(self, group: int, columns: list[str]) -> float:
        """A file states its sizes as encoded, where a repeated value takes a few bits."""
        about, total = self.metadata.row_group(group), 1.0
        for index in range(about.num_columns):
            chunk = about.column(index)
            path = chunk.path_in_schema
            if path in columns or path.partition(".")[0] in columns:
                each = self.metadata.schema.column(index).length or _NUMBER_BYTES
                # No value is longer than its chunk, so a small chunk needs no look.
                matters = chunk.total_uncompressed_size * chunk.num_values > BATCH_BYTES
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and matters:
                    each += self._longest_in_dictionary(group, path)
                total += max(chunk.total_uncompressed_size, each * chunk.num_values)
        return float(total / about.num_rows)

    def _longest_in_dictionary(self, group: int, path: str) -> int:
        file = self._open(metadata=self.metadata, read_dictionary=[path])
        first_row = next(file.iter_batches(1, [group], [path], use_threads=False))
        return max(map(_longest, first_row.columns), default=0)


def _longest(values: pa.Array) -> int:
    if isinstance(values, pa.DictionaryArray):
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0
    if isinstance(values, pa.StructArray):
        return max(map(_longest, values.flatten()), default=0)
    return _longest(values.values) if pa.types.is_nested(values.type) else 0
