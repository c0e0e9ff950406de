"""Finds the JSON schema that a request holds its answer to, and checks the answer."""

from functools import lru_cache
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord


def schema_of(body: JsonObject) -> Any:
    """Returns None if the answer need not be JSON, and an empty schema if any JSON will do."""
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and wanted.get("type") in ("json_schema", "json_object"):
        named = wanted.get("json_schema")
        return named.get("schema", {}) if isinstance(named, dict) else {}
    wanted = body.get("structured_outputs")
    if isinstance(wanted, dict):
        return {} if wanted.get("json_object") else wanted.get("json")
    return None


def inner_schema(given: Any) -> Any:
    """Takes a schema out of OpenAI's `{name, strict, schema}`, which as a schema checks nothing."""
    is_envelope = isinstance(given, dict) and isinstance(given.get("schema"), dict)
    return given["schema"] if is_envelope else given


def schema_in_settings(settings: JsonObject) -> Any:
    """Does the same for a job, from the settings that its output folder holds."""
    params = {key.removeprefix("request.params."): value for key, value in settings.items()}
    return inner_schema(settings.get("request.json_schema", schema_of(params)))


def check_schema(schema: Any) -> None:
    """Raises InvalidRecord if it does not compile."""
    _validator(schema)


def violation(text: str, schema: Any) -> str | None:
    """Says why `text` does not meet the schema, or None if it does."""
    from referencing.exceptions import Unresolvable

    from batchgen.requests import schema_limits

    try:
        value = msgspec.json.decode(text)
        error = schema_limits.first_error(_validator(schema).iter_errors(value))
    except (msgspec.DecodeError, RecursionError) as problem:
        return f"is not valid JSON ({problem})"
    except TimeoutError:
        return f"took over {schema_limits.MOST_S:g} s to check; simplify the schema's patterns"
    except Unresolvable as problem:
        return f"cannot be checked ({problem})"
    return error and f"does not meet the schema at {error.json_path}: {error.message}"


def _validator(schema: Any) -> Any:
    return _compile(schema if isinstance(schema, str) else jsontext.dumps(schema))


@lru_cache(maxsize=256)
def _compile(text: str) -> Any:
    import jsonschema
    from referencing import Registry

    from batchgen.requests import schema_limits

    try:
        schema = msgspec.json.decode(text)
        if not isinstance(schema, dict):
            raise InvalidRecord("The JSON schema must be an object.")
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
    except (msgspec.DecodeError, RecursionError, TypeError, AttributeError) as error:
        raise InvalidRecord(f"The JSON schema is not valid: {error}") from None
    except jsonschema.SchemaError as error:
        problem = f"The JSON schema is not valid at {error.json_path}: {error.message}"
        raise InvalidRecord(problem) from None
    # A reference to the root would otherwise go back to the class that `$schema` names.
    schema.pop("$schema", None)
    # An empty registry fetches no remote $ref.
    return schema_limits.bounded(kind)(schema, registry=Registry())
