"""Applies a table's view of one of its files: deleted rows and renamed columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.state.bitmaps import unpacked
from batchgen.state.documents import TableView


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
