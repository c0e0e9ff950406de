"""Recognises a provider's batch line, and picks its translation."""

from typing import NamedTuple

from batchgen.errors import describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers import anthropic, bedrock, gemini
from batchgen.render.providers.fields import Fields, unsupported


class _Layout(NamedTuple):
    prompt_keys: tuple[str, ...]  # an object is a request if it has one of these
    id_field: str


# By the field of the line that holds the request.
_LAYOUTS = {
    "params": _Layout(("messages",), "custom_id"),  # Anthropic
    "modelInput": _Layout(("messages", "inputText", "prompt"), "recordId"),  # Bedrock
    "request": _Layout(("contents", "messages"), "key"),  # Vertex AI and Gemini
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
# Bedrock's additions to any model's body, such as a guardrail, have names that begin so.
_BEDROCK_PREFIX = "amazon-bedrock-"
FIELDS = (*_LAYOUTS, "recordId", "key")


def request_field_in(fields: JsonObject) -> str | None:
    """Returns the name of the field that holds a provider's request, if there is one."""
    for name, layout in _LAYOUTS.items():
        request = fields.get(name)
        if isinstance(request, dict) and any(map(request.get, layout.prompt_keys)):
            return name
    return None


def id_in(fields: JsonObject) -> object:
    """Returns the id of a provider's line, or None."""
    request_field = request_field_in(fields)
    if request_field is None:
        return None
    return fields.get(_LAYOUTS[request_field].id_field)


def translate(request_field: str, given: JsonObject, job_task: str) -> JsonObject:
    """Returns an OpenAI body. Raises InvalidRecord if a part or a setting would be lost."""
    request = Fields(given)
    try:
        if "contents" in request:
            body = gemini.translate(request)
        elif "messages" not in request:
            body = bedrock.translate_text(request, job_task)
        elif request_field == "params" or "anthropic_version" in request:
            body = anthropic.translate(request)
        elif _is_converse(given):
            body = bedrock.translate_converse(request)
        elif "system" in request or "stop_sequences" in request:
            body = anthropic.translate(request)
        else:  # many models on Bedrock take OpenAI's body
            for name, value in given.items():
                if name.startswith(_BEDROCK_PREFIX) and value:
                    raise unsupported(f"{request_field}.{name}")
            return given
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InvalidRecord(
            f"`{request_field}` is not a request as its provider defines it ({describe(error)})."
        ) from None
    if unused := request.unused():
        paths = [f"{request_field}.{name}" for name in dict.fromkeys(unused)]
        raise unsupported("`, `".join(paths))
    return body


def _is_converse(request: JsonObject) -> bool:
    """Converse has keys of its own, and its content blocks have no `type`, as OpenAI's have."""
    contents = [request.get("system")]
    contents += [turn.get("content") for turn in request["messages"]]
    fields = Fields(request)
    if any(key in fields for key in _CONVERSE_KEYS):
        return True
    for blocks in contents:
        if blocks and isinstance(blocks, list) and "type" not in blocks[0]:
            return True
    return False
