"""Recognises a provider's batch line, and picks its translation."""

from batchgen.errors import describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers import anthropic, bedrock, gemini
from batchgen.render.providers.fields import Fields, uncarried

# Each field that may hold a line's request, what marks it as one, and the field with the line's id.
_LAYOUTS = {
    "params": ({"messages"}, "custom_id"),
    "modelInput": ({"messages", "inputText", "prompt"}, "recordId"),
    "request": ({"contents", "messages"}, "key"),
}
_CONVERSE_KEYS = (
    "inferenceConfig",
    "toolConfig",
    "schemaVersion",
    "guardrailConfig",
    "outputConfig",
    "promptVariables",
    "additionalModelRequestFields",
)
_BEDROCKS_OWN = "amazon-bedrock-"  # starts what Bedrock adds to any model's body, as a guardrail
FIELDS = (*_LAYOUTS, "recordId", "key")


def holder_in(fields: JsonObject) -> str | None:
    """Returns the name of the field that holds a provider's request, if there is one."""
    for name, (marks, _) in _LAYOUTS.items():
        if isinstance(request := fields.get(name), dict) and any(map(request.get, marks)):
            return name
    return None


def id_in(fields: JsonObject) -> object:
    return (holder := holder_in(fields)) and fields.get(_LAYOUTS[holder][1])


def translate(holder: str, given: JsonObject, usual_kind: str) -> JsonObject:
    """Raises InvalidRecord for a line that would lose a part, or a setting."""
    request = Fields(given)
    try:
        if "contents" in request:
            body = gemini.translate(request)
        elif "messages" not in request:
            body = bedrock.translate_text(request, usual_kind)
        elif holder == "params" or "anthropic_version" in request:
            body = anthropic.translate(request)
        elif _is_converse(given):
            body = bedrock.translate_converse(request)
        elif "system" in request or "stop_sequences" in request:
            body = anthropic.translate(request)
        else:  # many models on Bedrock take OpenAI's body
            if own := [name for name in given if name.startswith(_BEDROCKS_OWN) and given[name]]:
                raise uncarried(f"{holder}.{own[0]}")
            return given
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        problem = f"`{holder}` is not a request as its provider defines it ({describe(error)})."
        raise InvalidRecord(problem) from None
    if unused := request.unused():
        raise uncarried("`, `".join(f"{holder}.{name}" for name in dict.fromkeys(unused)))
    return body


def _is_converse(request: JsonObject) -> bool:
    """Its blocks are told by their one key, where OpenAI's have a `type`."""
    contents = [request.get("system"), *(turn.get("content") for turn in request["messages"])]
    blocks = (content[0] for content in contents if content and isinstance(content, list))
    fields = Fields(request)
    has_own_keys = any(key in fields for key in _CONVERSE_KEYS)
    return has_own_keys or any("type" not in block for block in blocks)
