"""Reads request parameters from a record's own fields, such as a `temperature` column."""

from typing import Any

from batchgen.errors import UsageError
from batchgen.records import InvalidRecord
from batchgen.render.cells import parse_cell
from batchgen.render.parameters import parse_if_json, unpadded
from batchgen.requests.base import Kind
from batchgen.requests.generation import Generation
from batchgen.requests.known_parameters import KNOWN_PARAMETERS
from batchgen.spec.params import read_param

# Any other parameter of one word, such as `user` or `priority`, is far likelier to be data.
_ONE_WORD = {"dimensions", "logprobs", "n", "seed", "stop", "temperature", "tools"}
_SEVERAL_WORDS = {name for name in KNOWN_PARAMETERS if "_" in name}
_LIKELY_DATA = {"input_type", "json_schema", "request_id", "session_id", "service_tier", "top_n"}
_PARAMETERS = frozenset((_SEVERAL_WORDS - _LIKELY_DATA) | _ONE_WORD)
# Beside a record's `prompt` or `messages`, a field with one of these names is part of the request.
PARAMETER_FIELDS = _PARAMETERS | {"system"}

TOOL_PARAMETERS = {"tools", "tool_choice", "parallel_tool_calls"}
_FOR_EMBEDDINGS = {"dimensions", "encoding_format", "embed_dtype"}
_FOR_ANY_KIND = {"truncate_prompt_tokens", "truncation_side", "add_special_tokens", "extra_body"}
# A cell may hold these as JSON, which begins with this bracket.
_JSON_OPENINGS = {
    "tools": "[",
    "tool_choice": "{",
    "response_format": "{",
    "structured_outputs": "{",
}
_ALWAYS_TEXT = {"cache_salt", "chat_template", "guided_grammar", "guided_regex", "stop_regex"}


def applies_to(name: str, kind: Kind) -> bool:
    if name in TOOL_PARAMETERS:
        return kind.name == "chat"
    if name in _FOR_EMBEDDINGS:
        return kind.name == "embedding"
    if name in _FOR_ANY_KIND:
        return True
    return name in _PARAMETERS and isinstance(kind, Generation)


def read_parameter(name: str, given: Any) -> Any:
    """Parses text as a cell, since no server takes a number or an object as text."""
    value = unpadded(given)
    if name in _JSON_OPENINGS:
        return parse_if_json(value, name, _JSON_OPENINGS[name])
    if isinstance(value, str) and name not in _ALWAYS_TEXT:
        value = parse_cell(value)
        if name == "stop":  # a stop string may look like a number, and is still text
            is_string_list = isinstance(value, list) and all(isinstance(s, str) for s in value)
            if not is_string_list:
                value = given
    try:
        return read_param(name, value)
    except UsageError:
        raise InvalidRecord(
            f"The field `{name}` is taken for that parameter, and holds no value that it can have. "
            'If it is only data, set request.prompt: "{{ prompt }}".'
        ) from None
