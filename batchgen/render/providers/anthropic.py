"""Translates a request to Anthropic's Messages API, which Bedrock and Vertex also take."""

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers.fields import Fields, unsupported
from batchgen.render.providers.openai_body import (
    Turn,
    function_tool,
    named_tool_choice,
    schema_format,
    take_messages,
    with_prefill,
)

_SETTINGS = {
    "model": "model",
    "max_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_sequences": "stop",
}
# A beta's flag does nothing by itself: each feature has fields of its own.
_BOOKKEEPING = ("metadata", "service_tier", "stream", "anthropic_beta", "betas")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(request: Fields) -> JsonObject:
    request.skip("anthropic_version", "cache_control", *_BOOKKEEPING)
    request.skip_if("thinking", {"type": "disabled"})
    body: JsonObject = {"messages": take_messages(request, _turn)}
    body |= request.take_renamed(_SETTINGS)
    body |= _tools(request)
    body |= _format(request)
    return with_prefill(body)


def _turn(role: str, blocks: list[Fields]) -> Turn:
    turn = Turn(role)
    for block in blocks:
        block.skip("cache_control")
        block.skip_if("citations", {"enabled": False})
        kind = block.take("type", "text")
        source = block.take_object("source")
        match kind, source.take("type"):
            case "text", _:
                turn.add_text(block.require("text"))
            case "image", "base64":
                media_type = source.require("media_type")
                data = source.require("data")
                turn.add_image(f"data:{media_type};base64,{data}")
            case "image", "url":
                turn.add_image(source.require("url"))
            case "document", "text":
                source.skip("media_type")
                texts = [block.take("title"), block.take("context"), source.require("data")]
                turn.add_text("\n\n".join([text for text in texts if text]))
            case "tool_use", _:
                block.skip("caller")
                turn.add_call(block.require("id"), block.require("name"), block.take("input"))
            case "tool_result", _:
                content = _turn("tool", block.take_objects("content")).content()
                call_id = block.require("tool_use_id")
                turn.add_result(call_id, content, is_error=block.take("is_error", False))
            case _:
                raise unsupported(kind)
    return turn


def _tools(request: Fields) -> JsonObject:
    tools = []
    for tool in request.take_objects("tools"):
        schema = tool.take("input_schema")
        if schema is None:
            raise InvalidRecord(f"The tool `{tool.take('name')}` runs only on Anthropic's servers.")
        if examples := tool.take("input_examples"):
            schema = schema | {"examples": examples}
        tool.skip("type", "cache_control")
        tool.skip_if("defer_loading", False)
        tools.append(function_tool(tool, schema, tool.take("strict")))
    params: JsonObject = {"tools": tools} if tools else {}

    choice = request.take_object("tool_choice")
    choice_type = choice.take("type")
    if choice_type == "tool":
        params["tool_choice"] = named_tool_choice(choice.require("name"))
    elif choice_type:
        params["tool_choice"] = _TOOL_CHOICES[choice_type]
    if choice.take("disable_parallel_tool_use"):
        params["parallel_tool_calls"] = False
    return params


def _format(request: Fields) -> JsonObject:
    config = request.take_object("output_config")
    output_format = config.take("format") or request.take("output_format")
    if not output_format:
        return {}
    return {"response_format": schema_format(output_format["schema"])}
