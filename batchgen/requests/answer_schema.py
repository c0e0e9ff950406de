"""Finds the JSON schema that a request's answer must meet, and checks the answer."""

from functools import lru_cache
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests import patterns

# A request that has none of these has no schema.
FIELDS = frozenset({"response_format", "structured_outputs", "guided_json", "json_schema", "text"})
# A schema may be pasted with what was around it: OpenAI's `{name, strict, schema}`, a tool's
# definition, or a whole batch line. The first keys hold a schema, and the second another wrapper.
_SCHEMA_KEYS = ("schema", "json_schema", "parameters", "input_schema")
_WRAPPER_KEYS = ("body", "response_format", "text", "format", "function")
_SCHEMA_PATHS = (
    ("response_format", "json_schema", "schema"),
    ("structured_outputs", "json"),
    ("guided_json",),
)
_JSON_FORMATS = ("json_schema", "json_object", "json")
# An object is a schema, and not a wrapper, if it has one of these types or keywords.
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SCHEMA_KEYWORDS = {"properties", "required", "items", "enum", "$ref", "anyOf", "oneOf", "allOf"}
_ANNOTATIONS = ("$", "x-", "title", "description", "default", "examples", "definitions")


def schema_of(body: JsonObject) -> Any:
    """Returns None if the answer need not be JSON, and an empty schema if any JSON will do."""
    text = body.get("text")  # the Responses API has its format there
    text_format = text.get("format") if isinstance(text, dict) else None
    for answer_format in (body.get("response_format"), text_format):
        if isinstance(answer_format, dict) and answer_format.get("type") in _JSON_FORMATS:
            return _schema_in_format(answer_format)
    structured = body.get("structured_outputs")
    if isinstance(structured, dict):
        if structured.get("json_object"):
            return {}
        return inner_schema(structured.get("json"))
    return inner_schema(body.get("guided_json", body.get("json_schema")))


def _schema_in_format(answer_format: JsonObject) -> Any:
    """Servers differ on where it goes: llama.cpp has `schema`, and TGI `value`."""
    wrapper = answer_format.get("json_schema")
    if not isinstance(wrapper, dict):
        return inner_schema(answer_format.get("schema") or answer_format.get("value") or {})
    if _is_schema(wrapper):
        return wrapper
    return inner_schema(wrapper.get("schema", {}))


def inner_schema(given: Any) -> Any:
    """Takes a schema out of its wrappers. Used as a schema, a wrapper would check nothing."""
    if not isinstance(given, dict) or _is_schema(given):
        return given
    for key in (*_SCHEMA_KEYS, *_WRAPPER_KEYS):
        inner = given.get(key)
        if isinstance(inner, dict) and (key in _SCHEMA_KEYS or not _is_schema(inner)):
            return inner_schema(inner)
    return given


def _is_schema(given: JsonObject) -> bool:
    return given.get("type") in _TYPES or not _SCHEMA_KEYWORDS.isdisjoint(given)


def with_inner_schemas(params: JsonObject) -> JsonObject:
    """Unwraps each schema, so that the model is given the one that its answer is checked with."""
    if FIELDS.isdisjoint(params):
        return params
    for path in _SCHEMA_PATHS:
        params = _unwrapped_at(params, *path)
    return params


def _unwrapped_at(value: Any, *path: str) -> Any:
    if not path:
        return inner_schema(value)
    key, *rest = path
    if not (isinstance(value, dict) and key in value):
        return value
    return value | {key: _unwrapped_at(value[key], *rest)}


def schema_in_settings(settings: JsonObject) -> Any:
    """Returns what `schema_of` would for a job, from the settings that its output folder holds."""
    if "request.program" in settings:  # its schema is for its requests, and not for what it returns
        return None
    params = {key.removeprefix("request.params."): value for key, value in settings.items()}
    return inner_schema(settings.get("request.json_schema", schema_of(params)))


def check_schema(schema: Any) -> None:
    """Raises InvalidRecord if the schema is not valid, or would check nothing."""
    _validator(schema)


def violation(text: str, schema: Any) -> str | None:
    """Returns why `text` fails the schema, as words to follow "The answer". None if it passes."""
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
    if error is None:
        return None
    return f"does not meet the schema at {error.json_path}: {error.message}"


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
        draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        draft.check_schema(schema, format_checker=schema_validator.SCHEMA_FORMATS)
    except (msgspec.DecodeError, RecursionError, TypeError, AttributeError) as error:
        raise InvalidRecord(f"The JSON schema is not valid: {error}") from None
    except jsonschema.SchemaError as error:
        problem = f"The JSON schema is not valid at {error.json_path}: {error.message}"
        raise InvalidRecord(problem) from None
    unknown = [key for key in schema if not key.startswith(_ANNOTATIONS)]
    if unknown and draft.VALIDATORS.keys().isdisjoint(schema):
        raise InvalidRecord(
            f"The JSON schema checks nothing: `{unknown[0]}` is not a keyword. "
            "Give it a `type`, and put an object's fields under `properties`."
        )
    # A reference to the root would otherwise go back to the class that `$schema` names.
    schema.pop("$schema", None)
    validator_class = schema_validator.adapted(draft)
    # An empty registry fetches no remote $ref.
    return validator_class(schema, registry=Registry())
