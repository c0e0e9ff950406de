"""Brings request parameters into the form that the engine acts on."""

from typing import Any

from batchgen.jsontext import JsonObject, Padded
from batchgen.records import InvalidRecord, overlay
from batchgen.requests import python_repr
from batchgen.requests.kinds import PROMPT_KEYS

_NOT_PARAMETERS = frozenset({"model", "stream", "stream_options", *PROMPT_KEYS})
# vLLM has dropped these names, and ignores them.
_GUIDED = {
    f"guided_{name}": name for name in ("json", "regex", "choice", "grammar", "whitespace_pattern")
}


def parameters(fields: JsonObject) -> JsonObject:
    return {key: fields[key] for key in sorted(fields) if key not in _NOT_PARAMETERS}


def modernised(fields: JsonObject, *, for_vllm: bool) -> JsonObject:
    """Unwraps `extra_body`, as OpenAI's client would. A server may still want the old names."""
    if "extra_body" in fields:
        rest = {key: value for key, value in fields.items() if key != "extra_body"}
        fields = overlay(rest, as_object(fields["extra_body"], "extra_body"))
    if guided := {new: fields[old] for old, new in _GUIDED.items() if fields.get(old) is not None}:
        kept = {key: value for key, value in fields.items() if not (for_vllm and key in _GUIDED)}
        fields = {"structured_outputs": guided} | kept
    return fields


def as_object(value: Any, name: str) -> JsonObject:
    value = parsed(value, name, "{")
    return without_nulls(value) if isinstance(value, dict) else {}


def parsed(value: Any, name: str, opening: str) -> Any:
    """A table's cell holds a list or an object as text."""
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
