"""Reads the parameters that stand beside a record's `prompt` or `messages`."""

from typing import Any

from batchgen.errors import UsageError
from batchgen.records import InvalidRecord
from batchgen.render.cells import spelt_by
from batchgen.render.parameters import parsed, unpadded
from batchgen.requests.base import Kind
from batchgen.requests.generation import Generation
from batchgen.requests.known_parameters import KNOWN_PARAMETERS
from batchgen.spec.params import read_param

# Any other parameter of one word, such as `user` or `priority`, is far likelier to be data.
_ONE_WORD = {"dimensions", "logprobs", "n", "seed", "stop", "temperature", "tools"}
_LIKELY_DATA = {"input_type", "json_schema", "request_id", "session_id", "service_tier", "top_n"}
_PARAMETERS = frozenset({n for n in KNOWN_PARAMETERS if "_" in n} - _LIKELY_DATA | _ONE_WORD)
BESIDE = _PARAMETERS | {"system"}

_OF_CHATS = {"tools", "tool_choice", "parallel_tool_calls"}
_OF_VECTORS = {"dimensions", "encoding_format", "embed_dtype"}
_OF_ANY = {"truncate_prompt_tokens", "truncation_side", "add_special_tokens", "extra_body"}
_STRUCTURED = {"tools": "[", "tool_choice": "{", "response_format": "{", "structured_outputs": "{"}
_TEXTS = {"cache_salt", "chat_template", "guided_grammar", "guided_regex", "stop_regex"}


def suits(name: str, kind: Kind) -> bool:
    if name in _OF_CHATS:
        return kind.name == "chat"
    if name in _OF_VECTORS:
        return kind.name == "embedding"
    return name in _OF_ANY or (name in _PARAMETERS and isinstance(kind, Generation))


def parameter(name: str, given: Any) -> Any:
    """Text is read as a cell is, since no server takes a number or an object as text."""
    value = unpadded(given)
    if name in _STRUCTURED:
        return parsed(value, name, _STRUCTURED[name])
    if isinstance(value, str) and name not in _TEXTS:
        value = spelt_by(value)
        is_texts = isinstance(value, list) and all(isinstance(one, str) for one in value)
        value = given if name == "stop" and not is_texts else value
    try:
        return read_param(name, value)
    except UsageError:
        raise InvalidRecord(
            f"The field `{name}` is taken for that parameter, and holds no value that it can have. "
            'If it is only data, set request.prompt: "{{ prompt }}".'
        ) from None
