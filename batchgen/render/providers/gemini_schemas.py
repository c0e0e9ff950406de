"""Turns Gemini's own schemas into JSON Schema."""

import re
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.providers.fields import Fields

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def json_schema(schema: Any) -> Any:
    """Gemini's are OpenAPI's, with types in capitals, numbers as text, and no `$` in a keyword."""
    if isinstance(schema, list):
        return list(map(json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    fields = Fields(schema)
    converted: JsonObject = {}
    type_name = fields.take("type", "").lower()
    if type_name not in ("", "type_unspecified"):
        converted["type"] = type_name
    if properties := fields.take("properties"):
        order = [*fields.take("propertyOrdering", ()), *properties]
        converted["properties"] = {
            name: json_schema(properties[name]) for name in order if name in properties
        }
    for name in _SUBSCHEMAS:
        if name in fields:
            converted[name] = json_schema(fields.take(name))
    for name in _COUNTS:
        if name in fields:
            converted[name] = int(fields.take(name))
    if values := fields.take("enum"):
        if type_name in ("integer", "number", "boolean"):
            values = [jsontext.parse(value) if type(value) is str else value for value in values]
        converted["enum"] = list(values)
    if ref := fields.take("ref") or fields.take("$ref"):
        converted["$ref"] = re.sub(r"^#/defs/", "#/$defs/", ref)

    definitions = fields.take("defs") or fields.take("$defs")
    is_nullable = fields.take("nullable")
    for name in fields.names():  # any other keyword is the same in JSON Schema
        converted[name] = schema[name]
    if is_nullable:
        converted = _or_null(converted)
    if definitions:  # added last, so that they stay at the root
        converted["$defs"] = {name: json_schema(inner) for name, inner in definitions.items()}
    return converted


def _or_null(schema: JsonObject) -> JsonObject:
    if "type" not in schema or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return {"anyOf": [schema, {"type": "null"}]}
    nullable = schema | {"type": [schema["type"], "null"]}
    if "enum" in schema:
        nullable["enum"] = [*schema["enum"], None]
    return nullable
