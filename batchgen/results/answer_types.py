"""Reads the properties of a job's JSON answer, and their column types, from its schema."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import pyarrow as pa
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.requests.answer_schema import schema_in_settings

_NUMBER_TYPES = {"integer", "number"}
_TIME_FORMATS = {"date": pa.date32(), "date-time": pa.timestamp("us", "UTC")}
# `bool` comes before `int`, of which it is a subclass.
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
# References that fan out could make a type of any size. Values beyond this many stay JSON text.
_MAX_NESTED_VALUES = 1000
MAX_EXACT_IN_FLOAT = 2**53  # a float holds every integer up to this
_INT64_LIMIT = 2**63


class Property:
    """Gathers all that a schema says of one value, through references and unions."""

    def __init__(self, root: JsonObject, schemas: list[Any], outer_ids: frozenset[int]) -> None:
        """`outer_ids` are the `id`s of the schemas of the values that hold this one."""
        schemas_by_id = _with_subschemas(root, schemas)
        self._root = root
        self._schemas = list(schemas_by_id.values())
        self._is_recursive = bool(schemas_by_id) and schemas_by_id.keys() <= outer_ids
        self._visited_ids = outer_ids | schemas_by_id.keys()
        self._json_types: set[str] = set()
        for schema in self._schemas:
            self._json_types.update(_json_types_in(schema))
        self._json_types.discard("null")

    @property
    def is_label(self) -> bool:
        lists_values = any("enum" in schema or "const" in schema for schema in self._schemas)
        return lists_values or self._json_types == {"boolean"}

    @property
    def is_number(self) -> bool:
        return bool(self._json_types) and self._json_types <= _NUMBER_TYPES

    def properties(self) -> dict[str, "Property"]:
        schemas_by_name: dict[str, list[Any]] = {}
        for schema in self._schemas:
            properties = schema.get("properties")
            if isinstance(properties, dict):
                for name, subschema in properties.items():
                    schemas_by_name.setdefault(name, []).append(subschema)
        return {name: self._inner(schemas) for name, schemas in schemas_by_name.items()}

    def column_type(self) -> pa.DataType:
        """A value with no single type is JSON text, and so is a recursive value inside itself."""
        return self._column_type(itertools.count())

    def _column_type(self, nested_values: Iterator[int]) -> pa.DataType:
        """`nested_values` counts the lists and objects of the whole column."""
        if self._json_types == {"integer"}:
            return pa.int64()
        if self.is_number:
            return pa.float64()
        if self._json_types == {"boolean"}:
            return pa.bool_()
        if self._json_types == {"string"}:
            return self._string_type()
        if next(nested_values) >= _MAX_NESTED_VALUES:
            return pa.string()
        if self._json_types == {"array"}:
            return self._list_type(nested_values)
        if self._json_types <= {"object"} and not self._is_recursive:
            return self._struct_type(nested_values)
        return pa.string()

    def _string_type(self) -> pa.DataType:
        formats = {str(schema["format"]) for schema in self._schemas if "format" in schema}
        if len(formats) != 1:
            return pa.string()
        return _TIME_FORMATS.get(formats.pop(), pa.string())

    def _list_type(self, nested_values: Iterator[int]) -> pa.DataType:
        item_schemas = []
        for schema in self._schemas:
            item_schemas += _item_schemas_in(schema)
        item = self._inner(item_schemas)
        if item._is_recursive:
            return pa.list_(pa.string())
        return pa.list_(item._column_type(nested_values))

    def _struct_type(self, nested_values: Iterator[int]) -> pa.DataType:
        properties = self.properties()
        if not properties:
            return pa.string()
        types = {name: inner._column_type(nested_values) for name, inner in properties.items()}
        return pa.struct(types)

    def _inner(self, schemas: list[Any]) -> "Property":
        return Property(self._root, schemas, self._visited_ids)


def answer_properties(settings: JsonObject) -> dict[str, Property]:
    schema = schema_in_settings(settings)
    if isinstance(schema, str):
        with suppress(ValueError):
            schema = jsontext.parse(schema)
    if not isinstance(schema, dict):
        return {}
    return Property(schema, [schema], frozenset()).properties()


def widen_to_fit(data_type: pa.DataType, value: Any) -> pa.DataType:
    """Returns the type, with text in place of each part of it that would lose some of the value."""
    if value is None or pa.types.is_string(data_type):
        return data_type
    if pa.types.is_list(data_type) and isinstance(value, list):
        item_type = data_type.value_type
        for item in value:
            item_type = widen_to_fit(item_type, item)
        return pa.list_(item_type)
    if pa.types.is_struct(data_type) and isinstance(value, dict):
        unknown_keys = value.keys() - {field.name for field in data_type}
        if unknown_keys:
            return pa.string()
        types = {field.name: widen_to_fit(field.type, value.get(field.name)) for field in data_type}
        return pa.struct(types)
    return data_type if _can_hold(data_type, value) else pa.string()


def _can_hold(data_type: pa.DataType, value: Any) -> bool:
    if isinstance(value, bool):
        return bool(pa.types.is_boolean(data_type))
    if isinstance(value, int | float):
        return _can_hold_number(data_type, value)
    # A schema's `format` is not validated, so a "date" may be any text.
    if isinstance(value, str) and pa.types.is_temporal(data_type):
        with suppress(ValueError):
            datetime.fromisoformat(value)  # Arrow takes the year 0, which its readers do not
            return bool(pa.scalar(value).cast(data_type).is_valid)
    return False


def _can_hold_number(data_type: pa.DataType, number: float) -> bool:
    if pa.types.is_floating(data_type):
        is_exact = isinstance(number, float) or abs(number) <= MAX_EXACT_IN_FLOAT
        return is_exact and math.isfinite(number)
    if pa.types.is_integer(data_type):
        limit = _INT64_LIMIT if isinstance(number, int) else MAX_EXACT_IN_FLOAT
        return -limit <= number < limit and number == int(number)
    return False


def _with_subschemas(root: JsonObject, schemas: list[Any]) -> dict[int, JsonObject]:
    """Returns the schemas, and all that their unions and references lead to, each by its `id`."""
    schemas_by_id: dict[int, JsonObject] = {}
    queue = deque(schemas)
    while queue:
        schema = queue.popleft()
        if isinstance(schema, dict) and id(schema) not in schemas_by_id:
            schemas_by_id[id(schema)] = schema
            queue.extend(_subschemas_in(root, schema))
    return schemas_by_id


def _subschemas_in(root: JsonObject, schema: JsonObject) -> Iterator[Any]:
    for key in ("allOf", "anyOf", "oneOf"):
        members = schema.get(key)
        if isinstance(members, list):
            yield from members
    reference = schema.get("$ref")
    if isinstance(reference, str):
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        with suppress(Unresolvable):
            yield resolver.lookup(reference).contents


def _item_schemas_in(schema: JsonObject) -> list[Any]:
    item_schemas = []
    for key in ("prefixItems", "items"):
        items = schema.get(key)
        if isinstance(items, list):
            item_schemas += items
        else:
            item_schemas.append(items)
    return item_schemas


def _json_types_in(schema: JsonObject) -> list[str]:
    """Returns the types that the schema declares, or else those of the values that it lists."""
    declared = schema.get("type")
    if declared and isinstance(declared, list):
        return [str(name) for name in declared]
    if declared:
        return [str(declared)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return []
    return [_json_type_of(value) for value in values]


def _json_type_of(value: Any) -> str:
    """A list or an object counts as a string, because its column holds it as JSON text."""
    for python_type, name in _JSON_TYPES.items():
        if isinstance(value, python_type):
            return name
    return "string"
