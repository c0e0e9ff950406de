"""Translates a request to Anthropic's Messages API, which Bedrock and Vertex also take."""

from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.prepare.providers.fields import (
    Fields,
    Turn,
    as_list,
    forcing,
    held_to,
    tool,
    with_prefill,
)
from batchgen.records import InvalidRecord

_SAME = ("model", "max_tokens", "temperature", "top_p", "top_k")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(request: Fields) -> JsonObject:
    request.take("anthropic_version")
    turns = [_turn("system", system)] if (system := request.take("system")) else []
    turns += [_turn(turn["role"], turn["content"]) for turn in request.take("messages")]
    body = {"messages": [message for turn in turns for message in turn.messages()]}
    body |= request.renamed({name: name for name in _SAME} | {"stop_sequences": "stop"})
    return with_prefill(body | _tools(request) | _format(request))


def _turn(role: str, content: Any) -> Turn:
    turn = Turn(role)
    for block in as_list(content):
        match block if isinstance(block, dict) else {"type": "text", "text": block}:
            case {"type": "text", "text": text}:
                turn.text(text)
            case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}:
                turn.image(f"data:{kind};base64,{data}")
            case {"type": "image", "source": {"type": "url", "url": url}}:
                turn.image(url)
            case {"type": "document", "source": {"type": "text", "data": text}}:
                turn.text(text)
            case {"type": "tool_use", "id": id_, "name": name}:
                turn.call(id_, name, block.get("input"))
            case {"type": "tool_result", "tool_use_id": id_}:
                turn.result(id_, _turn("tool", block.get("content")).content())
            case {"type": "thinking" | "redacted_thinking"}:
                pass  # an earlier turn's, which no other model could take up
            case _:
                raise Fields(block).refusal()
    return turn


def _tools(request: Fields) -> JsonObject:
    found: JsonObject = {}
    for one in request.take("tools", ()):
        if "input_schema" not in one:
            raise InvalidRecord(f"The tool `{one.get('name')}` runs only on Anthropic's servers.")
        found.setdefault("tools", []).append(
            tool(one["name"], one.get("description"), one["input_schema"])
        )
    choice = request.inside("tool_choice")
    if kind := choice.take("type"):
        found["tool_choice"] = forcing(choice.take("name")) if kind == "tool" else _CHOICES[kind]
    if choice.take("disable_parallel_tool_use"):
        found["parallel_tool_calls"] = False
    return found


def _format(request: Fields) -> JsonObject:
    wanted = request.inside("output_config").take("format") or request.take("output_format")
    return {"response_format": held_to(wanted["schema"])} if wanted else {}
