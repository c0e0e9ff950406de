"""Holds what a table says of one of its files' rows: which are live, and their partition."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.jsontext import JsonObject
from batchgen.sources.arrow_values import rows_of
from batchgen.state.bitmaps import unpacked


def live_rows(deleted: bytes, rows: int) -> Any:
    """Returns a flag for each of the file's rows."""
    return np.unpackbits(np.frombuffer(unpacked(deleted), np.uint8), count=rows) == 0


def constants_of(partitions: pa.RecordBatch) -> list[JsonObject]:
    """Decimals and bytes become text here, since a snapshot is JSON."""
    return [
        {k: v if type(v) in (int, float, bool, type(None)) else str(v) for k, v in row.items()}
        for row in rows_of(partitions, partitions.schema.names)
    ]
