"""Decides whether a request may take the direct path, and splits it into its shape and the rest.

A request's shape is all of it but its text, its seed and its `max_tokens`. Most jobs have one.
"""

from typing import Any, NamedTuple

import msgspec

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS, Request
from batchgen.requests.kinds import KINDS
from batchgen.requests.scoring import Score

# With these parameters, the direct path builds the response itself.
_PLAIN = {
    *("model", "user", "add_special_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "bad_words"),
    *("allowed_token_ids", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens", "response_format", "structured_outputs"),
    *("repetition_detection", "cache_salt"),
}
_PLAIN_CHAT = {"chat_template_kwargs", "add_generation_prompt", "reasoning_effort"}
# With these it only makes the token ids, and vLLM's own code builds the response.
_RICH = {"n", "logprobs", "return_token_ids", "return_tokens_as_token_ids"}
_RICH_CHAT = {
    "continue_final_message",
    "top_logprobs",
    "include_reasoning",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
}
_EMBEDDING = {
    *("model", "user", "add_special_tokens", "dimensions", "use_activation"),
    *("truncate_prompt_tokens", "encoding_format", "cache_salt"),
}
_SCORING = {"model", "user", "use_activation", "truncate_prompt_tokens", "chat_template_kwargs"}
_KNOWN = {
    "chat": _PLAIN | _PLAIN_CHAT | _RICH | _RICH_CHAT,
    "completion": _PLAIN | _RICH,
    "embedding": _EMBEDDING,
    "classify": _EMBEDDING - {"dimensions", "encoding_format"},
    "score": _SCORING | {"instruction"},
    "rerank": _SCORING | {"instruction", "top_n"},
}
PAIRED = ("score", "rerank")  # the kinds whose prompts are pairs of texts
POOLED = ("embedding", "classify", *PAIRED)  # the kinds that generate no tokens
_LENGTH_KEYS = {"chat": LENGTH_KEYS, "completion": ("max_tokens",)}
_ROLES = ("system", "user", "assistant")
_SEEDS = range(1 << 63)
# It stands for a record's text when a shape is learnt. Its white space shows any trimming.
_SAMPLE_TEXT = " Café 12,\n"


class Shape(NamedTuple):
    kind: str
    roles: tuple[str, ...]
    params: bytes  # a JSON object

    def fields(self) -> JsonObject:
        return dict(msgspec.json.decode(self.params))

    def sample_body(self) -> JsonObject:
        kind = KINDS[self.kind]
        if isinstance(kind, Score):
            query, document = self.sample_prompt()
            return self.fields() | {kind.query_key: query, kind.prompt_key: document}
        return self.fields() | {kind.prompt_key: self.sample_prompt()}

    def sample_prompt(self) -> Any:
        if self.kind in PAIRED:
            return f"{_SAMPLE_TEXT}Why? ", _SAMPLE_TEXT
        if self.kind != "chat":
            return _SAMPLE_TEXT
        return [{"role": role, "content": _SAMPLE_TEXT} for role in self.roles]


class Parts(NamedTuple):
    shape: Shape
    prompt: Any  # a text, a chat's messages, or pairs of texts
    max_tokens: int | None = None
    seed: int | None = None


def split(request: Request) -> Parts | None:
    """Returns None for a request that only vLLM's serving code can serve, or refuse, exactly."""
    name = request.kind
    if name not in _KNOWN:
        return None
    kind = KINDS[name]
    params = dict(request.body)  # what is left in it goes into the shape
    if isinstance(kind, Score):
        return _split_pairs(kind, params)

    prompt = params.pop(kind.prompt_key, None)
    if name == "chat":
        roles = _roles(prompt)
        if roles is None:
            return None
    elif _is_text(prompt):
        roles = ()
    else:
        return None

    max_tokens = None
    for key in _LENGTH_KEYS.get(name, ()):
        value = params.pop(key, None)
        if value is None:
            continue
        is_set_twice = max_tokens is not None
        if is_set_twice or type(value) is not int or value < 1:
            return None
        max_tokens = value

    seed = None if name in POOLED else params.pop("seed", None)
    if seed is not None and (type(seed) is not int or seed not in _SEEDS):
        return None
    if not params.keys() <= _KNOWN[name] or params.get("encoding_format", "float") != "float":
        return None
    return Parts(Shape(name, roles, jsontext.encode(params)), prompt, max_tokens, seed)


def _split_pairs(kind: Score, params: JsonObject) -> Parts | None:
    pairs = kind.pairs(params)
    del params[kind.query_key]
    del params[kind.prompt_key]
    are_texts = all(_is_text(first) and _is_text(second) for first, second in pairs)
    if not (pairs and are_texts and params.keys() <= _KNOWN[kind.name]):
        return None
    shape = Shape(kind.name, (), jsontext.encode(params))
    return Parts(shape, pairs)


def has_plain_answer(fields: JsonObject) -> bool:
    """Tells whether the answer is one text or vector, with nothing beside it."""
    rich = fields.keys() & (_RICH | _RICH_CHAT)
    return not rich or (rich == {"n"} and fields["n"] == 1)


def _roles(messages: Any) -> tuple[str, ...] | None:
    """Returns None unless every message is plain text in one of the usual roles."""
    if type(messages) is not list:
        return None
    for message in messages:
        if type(message) is not dict or len(message) != 2:  # a role and a content
            return None
        if message.get("role") not in _ROLES or not _is_text(message.get("content")):
            return None
    return tuple([message["role"] for message in messages])


def _is_text(value: Any) -> bool:
    return type(value) is str and value != ""
