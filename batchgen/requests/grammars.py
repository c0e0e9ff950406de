"""Finds a request's grammar. No answer is checked against one, so the engine must enforce it."""

from batchgen.jsontext import JsonObject

VLLM_FIELD = "structured_outputs"
# llama.cpp's name, SGLang's, and the one that vLLM had before.
_OTHER_FIELDS = ("grammar", "ebnf", "guided_grammar")
FIELDS = frozenset({VLLM_FIELD, *_OTHER_FIELDS})
# A probe allows only this word, to see whether the engine enforces a constraint.
ODD_WORD = "zq7"
# A probe takes these from the request.
PROBE_FIELDS = ("model", "chat_template_kwargs", "reasoning_effort")
# The first has no opening quote, so that it finds `guided_grammar` too.
_KEYS_IN_JSON = (b'grammar":', b'"ebnf":', b'"structural_tag":')


def fields_in(body: JsonObject) -> tuple[str, ...]:
    """Returns the fields that hold a grammar, or structural tags, which are made into one."""
    fields = tuple(name for name in _OTHER_FIELDS if name in body and _is_text(body[name]))
    options = body.get(VLLM_FIELD)
    if isinstance(options, dict) and (options.get("grammar") or options.get("structural_tag")):
        return (VLLM_FIELD, *fields)
    return fields


def may_be_in(bodies: list[bytes]) -> bool:
    """Searches bodies without parsing them. False means that none has a grammar."""
    joined = b"".join(bodies)
    return any(key in joined for key in _KEYS_IN_JSON)


def has_grammar(body: JsonObject) -> bool:
    """Tells whether a grammar governs the whole answer. Structural tags leave most of it free."""
    fields = fields_in(body)
    if fields == (VLLM_FIELD,):
        return bool(body[VLLM_FIELD].get("grammar"))
    return bool(fields)


def allowing_only(text: str, fields: tuple[str, ...]) -> JsonObject:
    """Returns these fields, each with a grammar that allows only this text."""
    grammar = f'root ::= "{text}"'
    return {name: {"grammar": grammar} if name == VLLM_FIELD else grammar for name in fields}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)
