"""Chooses the Arrow types of an export's columns, and turns JSON values into those types."""

import base64
import contextlib
from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import BatchgenError
from batchgen.results.answer_types import MAX_EXACT_IN_FLOAT
from batchgen.sources.names import normal
from batchgen.sources.registry import named_format
from batchgen.state import given_table
from batchgen.state.documents import InputFile
from batchgen.state.output import Output
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for

_FILES_TO_ASK = 50  # of a large input, the schemas of about this many files are read
_READ_BUFFER_BYTES = 64 << 10


def declared_types(
    output: Output, files: list[InputFile], storage_options: dict[str, Any]
) -> dict[str, pa.DataType]:
    """Returns the types on which the input's files agree, if all of them are Parquet.

    They are by the `normal` names of their fields.
    """
    if any(file.origin or named_format(file.url) not in ("parquet", None) for file in files):
        return {}
    fields = list(given_table.removed_schema(output) or ())
    spacing = max(1, len(files) // _FILES_TO_ASK)
    for file in files[::spacing]:
        # The input may be gone by now; types then follow from the values.
        with contextlib.suppress(BatchgenError, pa.ArrowException, OSError):
            storage = storage_for(file.url, storage_options)
            fields += pq.read_schema(open_file(storage, file.url, file.size, _READ_BUFFER_BYTES))

    types_by_name: dict[str, set[pa.DataType]] = {}
    for field in fields:
        data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if not isinstance(data_type, pa.BaseExtensionType):  # such as a UUID, which is text by now
            types_by_name.setdefault(normal(field.name), set()).add(data_type)
    return {name: types.pop() for name, types in types_by_name.items() if len(types) == 1}


def python_type_of(value: Any) -> type:
    """Returns the type that a value counts as in `inferred_type`."""
    if isinstance(value, int) and not -MAX_EXACT_IN_FLOAT <= value < MAX_EXACT_IN_FLOAT:
        return str  # it may be an id, which no float holds
    if isinstance(value, float):  # or a subclass
        return float
    return type(value)


def inferred_type(python_types: Collection[type]) -> pa.DataType:
    """Returns the type of a column whose values have these types. Any other mixture is text."""
    types = set(python_types) - {type(None)}
    if types == {int}:
        return pa.int64()
    if types == {bool}:
        return pa.bool_()
    if types in ({float}, {int, float}):
        return pa.float64()
    return pa.string()


def typed_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    try:
        return pa.array([_from_json(value, data_type) for value in values], data_type)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise BatchgenError(
            f"A value does not fit its column's type, {data_type} ({error}). "
            "Export as JSONL instead."
        ) from None


def _from_json(value: Any, data_type: pa.DataType) -> Any:
    """Turns a value that was stored as JSON back into one that Arrow takes for the type."""
    types = pa.types
    if value is None:
        return None
    if types.is_string(data_type) or types.is_large_string(data_type):
        return jsontext.as_text(value)
    if types.is_struct(data_type):
        return {field.name: _from_json(value.get(field.name), field.type) for field in data_type}
    if types.is_map(data_type):
        return [
            (_from_json(key, data_type.key_type), _from_json(item, data_type.item_type))
            for key, item in value.items()
        ]
    if types.is_nested(data_type):
        return [_from_json(item, data_type.value_type) for item in value]
    if (
        types.is_binary(data_type)
        or types.is_large_binary(data_type)
        or types.is_fixed_size_binary(data_type)
    ):
        return base64.b64decode(value)
    if types.is_time(data_type):  # Arrow parses a time of day only as part of a timestamp
        return pa.scalar(f"1970-01-01T{value}").cast(pa.timestamp("ns")).cast(data_type)
    if types.is_timestamp(data_type) and data_type.unit in ("s", "ms"):
        # The text has six digits after the point, which Arrow will not parse into a coarser unit.
        return pa.scalar(value).cast(pa.timestamp("us", data_type.tz)).cast(data_type)
    if types.is_decimal(data_type) or (isinstance(value, str) and types.is_primitive(data_type)):
        return pa.scalar(str(value)).cast(data_type)
    if types.is_integer(data_type) and isinstance(value, float) and value.is_integer():
        return int(value)  # to a JSON schema, 3.0 is an integer
    if types.is_floating(data_type):
        return float(value)
    return value
