"""Reads a Parquet file in batches that stay small once they are decoded."""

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
        fitting_rows = int(BATCH_BYTES / self._row_bytes(group, columns))
        reads_all = len(columns) == len(self.names)
        batches = self._file.iter_batches(
            batch_size=max(1, min(_MAX_ROWS, fitting_rows)),
            row_groups=[group],
            columns=None if reads_all else columns,
            use_threads=False,
        )
        for batch in batches:
            if not reads_all:
                # Arrow takes a dot for a path, so `a.b` might bring a part of `a` with it.
                batch = batch.select(columns)
            # A batch that is larger than the estimate is cut up.
            slice_rows = max(1, batch.num_rows * BATCH_BYTES // max(BATCH_BYTES, batch.nbytes))
            for start in range(0, batch.num_rows, slice_rows):
                yield batch.slice(start, slice_rows)

    def _open(self, **options: Any) -> pq.ParquetFile:
        # In nanoseconds, Spark's INT96 times would wrap around beyond the year 2262.
        options["coerce_int96_timestamp_unit"] = "us"
        return pq.ParquetFile(self._stream, buffer_size=1 << 20, pre_buffer=False, **options)

    def _row_bytes(self, group: int, columns: list[str]) -> float:
        """Estimates the size of a row once it is decoded.

        A file states only encoded sizes, in which a repeated value takes a few bits.
        """
        row_group = self.metadata.row_group(group)
        total_bytes = 1.0  # never 0, as it is divided by
        for index in range(row_group.num_columns):
            chunk = row_group.column(index)
            path = chunk.path_in_schema
            top_column = path.partition(".")[0]
            if path not in columns and top_column not in columns:
                continue
            value_bytes = self.metadata.schema.column(index).length or _NUMBER_BYTES
            has_dictionary = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
            # No value is longer than its chunk, so a small chunk's dictionary need not be read.
            may_be_large = chunk.total_uncompressed_size * chunk.num_values > BATCH_BYTES
            if has_dictionary and may_be_large:
                value_bytes += self._longest_in_dictionary(group, path)
            total_bytes += max(chunk.total_uncompressed_size, value_bytes * chunk.num_values)
        return float(total_bytes / row_group.num_rows)

    def _longest_in_dictionary(self, group: int, path: str) -> int:
        file = self._open(metadata=self.metadata, read_dictionary=[path])
        batches = file.iter_batches(1, row_groups=[group], columns=[path], use_threads=False)
        first_row = next(batches)  # which comes with the whole dictionary
        return max(map(_longest_value, first_row.columns), default=0)


def _longest_value(values: pa.Array) -> int:
    """Returns the length of the longest value in any dictionary of the array."""
    if isinstance(values, pa.DictionaryArray):
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0
    if isinstance(values, pa.StructArray):
        return max(map(_longest_value, values.flatten()), default=0)
    if pa.types.is_nested(values.type):
        return _longest_value(values.values)
    return 0
