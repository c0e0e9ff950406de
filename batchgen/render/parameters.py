"""Brings request parameters into the form that the engine acts on."""

from typing import Any

from batchgen.jsontext import JsonObject, Padded
from batchgen.records import InvalidRecord, overlay
from batchgen.requests import python_repr
from batchgen.requests.kinds import PROMPT_KEYS

_NOT_PARAMETERS = frozenset({"model", "stream", "stream_options", *PROMPT_KEYS})
# vLLM has dropped these names, and ignores them. Each is now a key of `structured_outputs`.
_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
}


def sorted_parameters(fields: JsonObject) -> JsonObject:
    """Leaves out the request fields that are not parameters, such as `model` and the prompt."""
    return {key: fields[key] for key in sorted(fields) if key not in _NOT_PARAMETERS}


def modernised(params: JsonObject, *, for_vllm: bool) -> JsonObject:
    """Unwraps `extra_body` as OpenAI's client would, and turns `guided_*` into today's form."""
    if "extra_body" in params:
        rest = {key: value for key, value in params.items() if key != "extra_body"}
        params = overlay(rest, as_object(params["extra_body"], "extra_body"))
    guided = {new: params[old] for old, new in _GUIDED.items() if params.get(old) is not None}
    if not guided:
        return params
    if for_vllm:  # a server, which may be older, is sent the old names too
        params = {key: value for key, value in params.items() if key not in _GUIDED}
    return {"structured_outputs": guided} | params


def as_object(value: Any, name: str) -> JsonObject:
    """Returns the object in the field `name`, less its nulls. Any other value gives `{}`."""
    value = parse_if_json(value, name, "{")
    return without_nulls(value) if isinstance(value, dict) else {}


def parse_if_json(value: Any, name: str, opening: str) -> Any:
    """Parses text that begins with the bracket `opening`: a cell holds a list or object so."""
    if isinstance(value, str) and value.lstrip().startswith(opening):
        try:
            return python_repr.parse(value)
        except ValueError as error:
            raise InvalidRecord(f"`{name}` is not valid JSON: {error}") from None
    return value


def without_nulls(fields: JsonObject) -> JsonObject:
    return {key: unpadded(value) for key, value in fields.items() if value is not None}


def unpadded(value: Any) -> Any:
    """Drops the nulls that Arrow has added. One that a user wrote, as in a schema, stays."""
    if type(value) is Padded:
        return without_nulls(value)
    if type(value) is list and value and type(value[0]) is Padded:
        return list(map(unpadded, value))
    return value
