"""Translates a request to Anthropic's Messages API, which Bedrock and Vertex also take."""

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers.fields import (
    Fields,
    Turn,
    forcing,
    held_to,
    tool,
    uncarried,
    with_prefill,
)

_SAME = ("model", "max_tokens", "temperature", "top_p", "top_k")
# A beta's flag does nothing by itself: each feature has fields of its own.
_BOOKKEEPING = ("metadata", "service_tier", "stream", "anthropic_beta", "betas")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(request: Fields) -> JsonObject:
    request.skip("anthropic_version", "cache_control", *_BOOKKEEPING)
    request.skip_if("thinking", {"type": "disabled"})
    turns = [_turn("system", system)] if (system := request.each("system")) else []
    turns += [_turn(turn.need("role"), turn.each("content")) for turn in request.each("messages")]
    body = {"messages": [message for turn in turns for message in turn.messages()]}
    body |= request.renamed({name: name for name in _SAME} | {"stop_sequences": "stop"})
    return with_prefill(body | _tools(request) | _format(request))


def _turn(role: str, blocks: list[Fields]) -> Turn:
    turn = Turn(role)
    for block in blocks:
        block.skip("cache_control")
        block.skip_if("citations", {"enabled": False})
        kind, source = block.take("type", "text"), block.inside("source")
        match kind, source.take("type"):
            case "text", _:
                turn.text(block.need("text"))
            case "image", "base64":
                turn.image(f"data:{source.need('media_type')};base64,{source.need('data')}")
            case "image", "url":
                turn.image(source.need("url"))
            case "document", "text":
                source.skip("media_type")
                texts = block.take("title"), block.take("context"), source.need("data")
                turn.text("\n\n".join(filter(None, texts)))
            case "tool_use", _:
                block.skip("caller")
                turn.call(block.need("id"), block.need("name"), block.take("input"))
            case "tool_result", _:
                content = _turn("tool", block.each("content")).content()
                turn.result(block.need("tool_use_id"), content, block.take("is_error", False))
            case _:
                raise uncarried(kind)
    return turn


def _tools(request: Fields) -> JsonObject:
    found: JsonObject = {}
    for one in request.each("tools"):
        if (schema := one.take("input_schema")) is None:
            raise InvalidRecord(f"The tool `{one.take('name')}` runs only on Anthropic's servers.")
        if examples := one.take("input_examples"):
            schema = schema | {"examples": examples}
        one.skip("type", "cache_control")
        one.skip_if("defer_loading", False)
        found.setdefault("tools", []).append(tool(one, schema, one.take("strict")))
    choice = request.inside("tool_choice")
    if kind := choice.take("type"):
        found["tool_choice"] = forcing(choice.need("name")) if kind == "tool" else _CHOICES[kind]
    if choice.take("disable_parallel_tool_use"):
        found["parallel_tool_calls"] = False
    return found


def _format(request: Fields) -> JsonObject:
    wanted = request.inside("output_config").take("format") or request.take("output_format")
    return {"response_format": held_to(wanted["schema"])} if wanted else {}
