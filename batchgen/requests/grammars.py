"""Finds a request's grammar. No answer is checked against one, so the engine must enforce it."""

from batchgen.jsontext import JsonObject

VLLM_FIELD = "structured_outputs"
# llama.cpp's name, SGLang's, and the one that vLLM had before.
_OTHER_FIELDS = ("grammar", "ebnf", "guided_grammar")
FIELDS = frozenset({VLLM_FIELD, *_OTHER_FIELDS})


def fields_in(body: JsonObject) -> tuple[str, ...]:
    """Returns the fields that hold a grammar, or structural tags, which are made into one."""
    fields = tuple(name for name in _OTHER_FIELDS if name in body and _is_text(body[name]))
    wanted = body.get(VLLM_FIELD)
    if isinstance(wanted, dict) and (wanted.get("grammar") or wanted.get("structural_tag")):
        return (VLLM_FIELD, *fields)
    return fields


def may_be_in(bodies: list[bytes]) -> bool:
    """Takes bodies as JSON. If it says no, `fields_in` would find nothing in any of them."""
    joined = b"".join(bodies)
    return any(ending in joined for ending in (b'grammar":', b'"ebnf":', b'"structural_tag":'))


def has_grammar(body: JsonObject) -> bool:
    """Tells whether a grammar governs the whole answer. Structural tags leave most of it free."""
    fields = fields_in(body)
    if fields == (VLLM_FIELD,):
        return bool(body[VLLM_FIELD].get("grammar"))
    return bool(fields)


def allowing_only(text: str, fields: tuple[str, ...]) -> JsonObject:
    """Returns these fields, each with a grammar that has no other sentence."""
    grammar = f'root ::= "{text}"'
    return {name: {"grammar": grammar} if name == VLLM_FIELD else grammar for name in fields}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)
