"""Holds what a table says of one of its files' rows: which are live, and their partition."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.jsontext import JsonObject
from batchgen.sources.arrow_values import rows_of
from batchgen.state.bitmaps import unpacked


def live_rows(deleted: bytes, rows: int) -> Any:
    """Returns an array with a flag for each of the file's rows: True unless it is deleted."""
    bitmap = np.frombuffer(unpacked(deleted), np.uint8)
    return np.unpackbits(bitmap, count=rows) == 0


def constants_of(partitions: pa.RecordBatch) -> list[JsonObject]:
    """Returns the partition values in each row, in a form that a snapshot can store."""
    constants = []
    for row in rows_of(partitions, partitions.schema.names):
        constants.append({name: _storable(value) for name, value in row.items()})
    return constants


def _storable(value: Any) -> Any:
    """Decimals and bytes become text, since a snapshot is JSON."""
    # Not `isinstance`, since a decimal is a subclass of float here.
    if value is None or type(value) in (int, float, bool):
        return value
    return str(value)
