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
    """Returns each row as a dict with all of `names`.

    A column that the batch lacks, as it was not read, is null. A message can then still name it.
    """
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = []
    for name in names:
        if name in arrays:
            columns.append(_json_values(arrays[name]))
        else:
            columns.append([None] * batch.num_rows)
    rows = zip(*columns, strict=True)
    # This is `dict(zip(names, row))` for each row, with no Python code to run for each.
    named_rows = map(zip, itertools.repeat(names), rows)
    return map(dict, named_rows)


def refuse_duplicate_fields(fields: Iterable[pa.Field], path: str = "") -> None:
    """Refuses two columns with one name, at any depth, since a record could hold only one."""
    names: set[str] = set()
    for field in fields:
        if field.name in names:
            raise UnreadableFileError(f"it has two columns named `{path}{field.name}`. Rename one")
        names.add(field.name)
        type_ = field.type
        while type_.num_fields and not pa.types.is_struct(type_):  # a list or a map
            type_ = type_.field(0).type
        if type_.num_fields:
            refuse_duplicate_fields(type_, f"{path}{field.name}.")


def _json_values(column: pa.Array) -> list[Any]:
    """Returns JSON values that print as the column's own type does."""
    type_ = column.type
    if pa.types.is_float32(type_):  # 0.1, and not 0.10000000149
        texts = column.cast(pa.string()).to_pylist()
        return [None if text is None else _json_value(float(text)) for text in texts]
    if pa.types.is_duration(type_):
        column = column.cast(pa.int64())
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):  # times that Python cannot hold
        values = list(map(_python_value, column))
    if pa.types.is_string(type_) or pa.types.is_large_string(type_) or pa.types.is_integer(type_):
        return values
    return [_json_value(value) for value in values]


def _python_value(value: pa.Scalar) -> Any:
    """Converts a value as `as_py` does, but gives text for a time that Python cannot hold."""
    try:
        return value.as_py(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):
        if isinstance(value, pa.StructScalar):
            return {name: _python_value(inner) for name, inner in value.items()}
        if pa.types.is_nested(value.type):
            return list(map(_python_value, value.values))
        text = value.cast(pa.string()).as_py()
        return text.replace(" ", "T", 1)  # as in ISO 8601


def _json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, dict):
        return Padded({str(key): _json_value(item) for key, item in value.items()})
    if isinstance(value, bytes):
        return _Binary(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return WrittenFloat(f"{value:f}")
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


class _Binary(bytes):
    """Prints as text if it is UTF-8, since old writers store strings so. JSON gets Base64."""

    def __str__(self) -> str:
        try:
            return self.decode()
        except UnicodeDecodeError:
            return base64.b64encode(self).decode()
