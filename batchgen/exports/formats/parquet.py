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
            held: list[pa.Table] = []
            size = 0
            for rows in tables:
                held.append(self.columns.table(rows))
                if (size := size + held[-1].nbytes) >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(held))
                    held, size = [], 0
            if held:
                writer.write_table(pa.concat_tables(held))
