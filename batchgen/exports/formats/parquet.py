"""Writes Parquet, with a type for each column."""

from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.exports.formats.base import Format

_ROW_GROUP_BYTES = 32 << 20


class Parquet(Format):
    is_typed = True

    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        with pq.ParquetWriter(file, self.columns.schema, compression="zstd") as writer:
            row_group: list[pa.Table] = []
            size = 0
            for rows in tables:
                table = self.columns.table(rows)
                row_group.append(table)
                size += table.nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(row_group))
                    row_group = []
                    size = 0
            if row_group:
                writer.write_table(pa.concat_tables(row_group))
