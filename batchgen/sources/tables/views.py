"""Applies a table's view of one of its files: deleted rows and renamed columns."""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.state.documents import TableView


def packed(deleted_rows: Any) -> bytes:
    """Takes the rows' positions. The same rows always give the same bytes."""
    positions = np.asarray(deleted_rows, np.int64)
    if not positions.size:
        return b""
    bits = np.zeros(positions.max() + 1, bool)
    bits[positions] = True
    return zlib.compress(np.packbits(bits).tobytes())


def unpacked(deleted: bytes) -> bytes:
    return deleted and zlib.decompress(deleted)


def live_rows(deleted: bytes, rows: int) -> Any:
    """Returns a flag for each of the file's rows."""
    return np.unpackbits(np.frombuffer(unpacked(deleted), np.uint8), count=rows) == 0


def stored_names(view: TableView | None, schema: pa.Schema) -> dict[str, str]:
    """Returns the columns that the table has now, each with its name in this file."""
    if view is None or view.columns is None:
        return {name: name for name in schema.names}
    ids = {(field.metadata or {}).get(b"PARQUET:field_id"): field.name for field in schema}
    has_ids = ids.keys() != {None}
    found = {
        column.name: ids.get(b"%d" % column.field_id)
        if has_ids and column.field_id is not None
        else column.stored_name
        for column in view.columns
    }
    return {name: stored for name, stored in found.items() if stored in schema.names and stored}
