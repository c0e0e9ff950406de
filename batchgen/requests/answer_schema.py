"""Finds the JSON schema that a request holds its answer to, and checks the answer."""

from functools import lru_cache
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests import patterns

# A request that has none of these has no schema.
FIELDS = frozenset({"response_format", "structured_outputs", "guided_json", "json_schema", "text"})
# From a whole batch line down to OpenAI's `{name, strict, schema}`, or to a tool's definition.
_HOLD_SCHEMAS = ("schema", "json_schema", "parameters", "input_schema")
_HOLD_ENVELOPES = ("body", "response_format", "text", "format", "function")
_SCHEMA_PLACES = (
    ("response_format", "json_schema", "schema"),
    ("structured_outputs", "json"),
    ("guided_json",),
)
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TELLING_KEYWORDS = {"properties", "required", "items", "enum", "$ref", "anyOf", "oneOf", "allOf"}
_ANNOTATIONS = ("$", "x-", "title", "description", "default", "examples", "definitions")


def schema_of(body: JsonObject) -> Any:
    """Returns None if the answer need not be JSON, and an empty schema if any JSON will do."""
    text = body.get("text")
    for wanted in (body.get("response_format"), isinstance(text, dict) and text.get("format")):
        if isinstance(wanted, dict) and wanted.get("type") in (
            "json_schema",
            "json_object",
            "json",
        ):
            return _schema_in_format(wanted)
    wanted = body.get("structured_outputs")
    if isinstance(wanted, dict):
        return {} if wanted.get("json_object") else inner_schema(wanted.get("json"))
    return inner_schema(body.get("guided_json", body.get("json_schema")))


def _schema_in_format(wanted: JsonObject) -> Any:
    """Servers differ on where it goes: llama.cpp has `schema`, and TGI `value`."""
    named = wanted.get("json_schema")
    if not isinstance(named, dict):
        return inner_schema(wanted.get("schema") or wanted.get("value") or {})
    return named if _is_schema(named) else inner_schema(named.get("schema", {}))


def inner_schema(given: Any) -> Any:
    """Takes a schema out of whatever it was copied with, which as a schema would check nothing."""
    if not isinstance(given, dict) or _is_schema(given):
        return given
    for key in (*_HOLD_SCHEMAS, *_HOLD_ENVELOPES):
        inner = given.get(key)
        if isinstance(inner, dict) and (key in _HOLD_SCHEMAS or not _is_schema(inner)):
            return inner_schema(inner)
    return given


def _is_schema(given: JsonObject) -> bool:
    return given.get("type") in _TYPES or not _TELLING_KEYWORDS.isdisjoint(given)


def with_inner_schemas(params: JsonObject) -> JsonObject:
    """Returns parameters that hold the model to the schema that its answer is checked against."""
    if FIELDS.isdisjoint(params):
        return params
    for path in _SCHEMA_PLACES:
        params = _unwrapped_at(params, *path)
    return params


def _unwrapped_at(value: Any, *path: str) -> Any:
    if not path:
        return inner_schema(value)
    if not (isinstance(value, dict) and path[0] in value):
        return value
    return value | {path[0]: _unwrapped_at(value[path[0]], *path[1:])}


def schema_in_settings(settings: JsonObject) -> Any:
    """Does the same for a job, from the settings that its output folder holds."""
    if "request.program" in settings:  # its schema is for its requests, and not for what it returns
        return None
    params = {key.removeprefix("request.params."): value for key, value in settings.items()}
    return inner_schema(settings.get("request.json_schema", schema_of(params)))


def check_schema(schema: Any) -> None:
    """Raises InvalidRecord if it does not compile."""
    _validator(schema)


def violation(text: str, schema: Any) -> str | None:
    """Says why `text` does not meet the schema, or None if it does."""
    from referencing.exceptions import Unresolvable

    from batchgen.requests import schema_validator

    try:
        value = msgspec.json.decode(text)
        error = schema_validator.first_error(_validator(schema).iter_errors(value))
    except (msgspec.DecodeError, RecursionError) as problem:
        return f"is not valid JSON ({problem})"
    except TimeoutError:
        return f"took over {patterns.MAX_S:g} s to check; simplify the schema's patterns"
    except Unresolvable as problem:
        return f"cannot be checked ({problem})"
    return error and f"does not meet the schema at {error.json_path}: {error.message}"


def _validator(schema: Any) -> Any:
    return _compile(schema if isinstance(schema, str) else jsontext.dumps(schema))


@lru_cache(maxsize=256)
def _compile(text: str) -> Any:
    import jsonschema
    from referencing import Registry

    from batchgen.requests import schema_validator

    try:
        schema = msgspec.json.decode(text)
        if not isinstance(schema, dict):
            raise InvalidRecord("The JSON schema must be an object.")
        kind: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema, format_checker=schema_validator.SCHEMA_FORMATS)
    except (msgspec.DecodeError, RecursionError, TypeError, AttributeError) as error:
        raise InvalidRecord(f"The JSON schema is not valid: {error}") from None
    except jsonschema.SchemaError as error:
        problem = f"The JSON schema is not valid at {error.json_path}: {error.message}"
        raise InvalidRecord(problem) from None
    unknown = [key for key in schema if not key.startswith(_ANNOTATIONS)]
    if unknown and kind.VALIDATORS.keys().isdisjoint(schema):
        raise InvalidRecord(
            f"The JSON schema checks nothing: `{unknown[0]}` is not a keyword. "
            "Give it a `type`, and put an object's fields under `properties`."
        )
    # A reference to the root would otherwise go back to the class that `$schema` names.
    schema.pop("$schema", None)
    # An empty registry fetches no remote $ref.
    return schema_validator.adapted(kind)(schema, registry=Registry())
