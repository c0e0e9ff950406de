"""Turns Arrow's rows into JSON values."""

import base64
import datetime
import decimal
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from batchgen.errors import UnreadableFileError
from batchgen.jsontext import JsonObject, Padded, WrittenFloat


def rows_of(batch: pa.RecordBatch, names: list[str]) -> Iterator[JsonObject]:
    """Columns that were not read are null, so that a message can still name them."""
    read = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [_values(read[name]) if name in read else [None] * batch.num_rows for name in names]
    return map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True)))


def refuse_duplicate_fields(fields: Iterable[pa.Field], path: str = "") -> None:
    """A record could hold only one of two columns that have one name, at any depth."""
    names: set[str] = set()
    for field in fields:
        if field.name in names:
            raise UnreadableFileError(f"it has two columns named `{path}{field.name}`. Rename one")
        names.add(field.name)
        kind = field.type
        while kind.num_fields and not pa.types.is_struct(kind):  # a list or a map
            kind = kind.field(0).type
        if kind.num_fields:
            refuse_duplicate_fields(kind, f"{path}{field.name}.")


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
        values = list(map(_spelt, column))
    simple = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)
    return values if simple else [_plain(value) for value in values]


def _spelt(value: pa.Scalar) -> Any:
    """Writes as text only the times that Python cannot hold, and not their neighbours."""
    try:
        return value.as_py(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):
        if isinstance(value, pa.StructScalar):
            return {name: _spelt(inner) for name, inner in value.items()}
        if pa.types.is_nested(value.type):
            return list(map(_spelt, value.values))
        return value.cast(pa.string()).as_py().replace(" ", "T", 1)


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
