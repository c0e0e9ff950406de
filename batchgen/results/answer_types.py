"""Reads the properties of a job's JSON answer, and their column types, from its schema."""

import math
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

_NUMBERS = {"integer", "number"}
_FORMATS = {"date": pa.date32(), "date-time": pa.timestamp("us", "UTC")}
_KINDS = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
# References that fan out could make a type of any size. Values beyond this many stay JSON text.
_MAX_NESTED = 1000


class Property:
    """Gathers all that a schema says of one value, through references and unions."""

    def __init__(self, root: JsonObject, given: list[Any], above: frozenset[int]) -> None:
        """`above` are the schemas of the values that hold this one."""
        found: dict[int, JsonObject] = {}
        todo = list(given)
        for schema in todo:
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                todo += _members(root, schema)
        self._root, self._schemas = root, list(found.values())
        self._is_repeat, self._trail = bool(found) and found.keys() <= above, above | found.keys()
        self._kinds = {kind for schema in self._schemas for kind in _kinds_in(schema)} - {"null"}

    @property
    def is_label(self) -> bool:
        is_listed = any(schema.keys() & {"enum", "const"} for schema in self._schemas)
        return is_listed or self._kinds == {"boolean"}

    @property
    def is_number(self) -> bool:
        return bool(self._kinds) and self._kinds <= _NUMBERS

    def properties(self) -> dict[str, "Property"]:
        given: dict[str, list[Any]] = {}
        for schema in self._schemas:
            if isinstance(named := schema.get("properties"), dict):
                for name, one in named.items():
                    given.setdefault(name, []).append(one)
        return {name: Property(self._root, ones, self._trail) for name, ones in given.items()}

    def column_type(self, allowance: Iterator[int] | None = None) -> pa.DataType:
        """What has no one type is JSON text, and so is a recursive value inside itself."""
        allowance = allowance or iter(range(_MAX_NESTED))
        if self.is_number:
            return pa.int64() if self._kinds == {"integer"} else pa.float64()
        if self._kinds == {"boolean"}:
            return pa.bool_()
        if self._kinds == {"string"}:
            formats = {str(schema["format"]) for schema in self._schemas if "format" in schema}
            return _FORMATS.get(formats.pop(), pa.string()) if len(formats) == 1 else pa.string()
        if next(allowance, None) is None:
            return pa.string()
        if self._kinds == {"array"}:
            items = [one for schema in self._schemas for one in _items_in(schema)]
            item = Property(self._root, items, self._trail)
            return pa.list_(pa.string() if item._is_repeat else item.column_type(allowance))
        if self._kinds <= {"object"} and not self._is_repeat and (inner := self.properties()):
            return pa.struct({name: one.column_type(allowance) for name, one in inner.items()})
        return pa.string()


def answer_properties(settings: JsonObject) -> dict[str, Property]:
    schema = schema_in_settings(settings)
    if isinstance(schema, str):
        with suppress(ValueError):
            schema = jsontext.parse(schema)
    return Property(schema, [schema], frozenset()).properties() if isinstance(schema, dict) else {}


def fitted(kind: pa.DataType, value: Any) -> pa.DataType:
    """Returns the type, with text in place of each part of it that would lose some of the value."""
    if value is None or pa.types.is_string(kind):
        return kind
    if pa.types.is_list(kind) and isinstance(value, list):
        inner = kind.value_type
        for item in value:
            inner = fitted(inner, item)
        return pa.list_(inner)
    if pa.types.is_struct(kind) and isinstance(value, dict):
        if value.keys() <= {field.name for field in kind}:
            return pa.struct({one.name: fitted(one.type, value.get(one.name)) for one in kind})
        return pa.string()
    return kind if _holds(kind, value) else pa.string()


def _holds(kind: pa.DataType, value: Any) -> bool:
    if isinstance(value, bool):
        return bool(pa.types.is_boolean(kind))
    if isinstance(value, int | float):
        is_exact = isinstance(value, float) or abs(value) <= 2**53
        if pa.types.is_floating(kind):
            return is_exact and math.isfinite(value)
        limit = 2**63 if isinstance(value, int) else 2**53
        return pa.types.is_integer(kind) and -limit <= value < limit and value == int(value)
    # No validator holds an answer to its `format`.
    if isinstance(value, str) and pa.types.is_temporal(kind):
        with suppress(ValueError):
            datetime.fromisoformat(value)  # Arrow takes the year 0, which its readers do not
            return bool(pa.scalar(value).cast(kind).is_valid)
    return False


def _members(root: JsonObject, schema: JsonObject) -> Iterator[Any]:
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(members := schema.get(key), list):
            yield from members
    if isinstance(reference := schema.get("$ref"), str):
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        with suppress(Unresolvable):
            yield resolver.lookup(reference).contents


def _items_in(schema: JsonObject) -> Iterator[Any]:
    for given in (schema.get("prefixItems"), schema.get("items")):
        yield from given if isinstance(given, list) else [given]


def _kinds_in(schema: JsonObject) -> list[str]:
    if named := schema.get("type"):
        return list(map(str, named)) if isinstance(named, list) else [str(named)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return []
    return [
        next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "string")
        for value in values
    ]
