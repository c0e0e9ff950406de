"""Turns Gemini's own schemas into JSON Schema."""

import re
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.providers.fields import Fields

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def json_schema(schema: Any) -> Any:
    """They are OpenAPI's, with types in capitals, numbers as text, and no `$` in a keyword."""
    if isinstance(schema, list):
        return list(map(json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    fields = Fields(schema)
    found: JsonObject = {}
    if (kind := fields.take("type", "").lower()) not in ("", "type_unspecified"):
        found["type"] = kind
    if properties := fields.take("properties"):
        order = [*fields.take("propertyOrdering", ()), *properties]
        found["properties"] = {n: json_schema(properties[n]) for n in order if n in properties}
    found |= {name: json_schema(fields.take(name)) for name in _HOLD_SCHEMAS if name in fields}
    found |= {name: int(fields.take(name)) for name in _COUNTS if name in fields}
    if values := fields.take("enum"):
        is_spelt = kind in ("integer", "number", "boolean")
        found["enum"] = [jsontext.parse(v) if is_spelt and type(v) is str else v for v in values]
    if ref := fields.take("ref") or fields.take("$ref"):
        found["$ref"] = re.sub(r"^#/defs/", "#/$defs/", ref)
    definitions = fields.take("defs") or fields.take("$defs")
    is_nullable = fields.take("nullable")
    found |= {name: schema[name] for name in fields.names()}
    if is_nullable:
        found = _or_null(found)
    if definitions:
        found["$defs"] = {name: json_schema(one) for name, one in definitions.items()}
    return found


def _or_null(schema: JsonObject) -> JsonObject:
    if "type" not in schema or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return {"anyOf": [schema, {"type": "null"}]}
    values = {"enum": [*schema["enum"], None]} if "enum" in schema else {}
    return schema | {"type": [schema["type"], "null"]} | values
