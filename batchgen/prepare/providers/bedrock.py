"""Translates Bedrock's own bodies: Converse and Nova, Titan, and plain prompts such as Llama's."""

from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.prepare.providers.fields import Fields, Turn, as_list, forcing, tool, with_prefill

_SETTINGS = {
    "maxTokens": "max_tokens",
    "maxNewTokens": "max_tokens",
    "maxTokenCount": "max_tokens",
    "max_gen_len": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
    "stop": "stop",
}


def translate_converse(request: Fields) -> JsonObject:
    turns = [_turn("system", system)] if (system := request.take("system")) else []
    turns += [_turn(turn["role"], turn["content"]) for turn in request.take("messages")]
    body: JsonObject = {"messages": [message for turn in turns for message in turn.messages()]}
    request.take("schemaVersion")
    body |= request.inside("inferenceConfig").renamed(_SETTINGS)
    body |= request.inside("additionalModelRequestFields").renamed(_SETTINGS)
    config = request.inside("toolConfig")
    if specs := [one["toolSpec"] for one in config.take("tools", ()) if not one.get("cachePoint")]:
        body["tools"] = [
            tool(spec["name"], spec.get("description"), spec["inputSchema"]["json"])
            for spec in specs
        ]
    choice = Fields(config.take("toolChoice"))
    if "tool" in choice:
        body["tool_choice"] = forcing(choice.take("tool")["name"])
    elif "any" in choice:
        body["tool_choice"] = "required"
    return with_prefill(body)


def translate_text(request: Fields, usual_kind: str) -> JsonObject:
    """A `prompt` already holds its model's chat format. Titan's body is the same for vectors."""
    if "prompt" in request:
        return {"prompt": request.take("prompt")} | request.renamed(_SETTINGS)
    text = request.take("inputText")
    if usual_kind == "embedding" and "textGenerationConfig" not in request:
        return {"input": text} | request.renamed({"dimensions": "dimensions"})
    settings = request.inside("textGenerationConfig").renamed(_SETTINGS)
    return {"messages": [{"role": "user", "content": text}]} | settings


def _turn(role: str, content: Any) -> Turn:
    turn = Turn(role)
    for block in as_list(content):
        match block:
            case {"text": text}:
                turn.text(text)
            case {"json": value}:
                turn.text(jsontext.dumps(value))
            case {"image": {"format": kind, "source": {"bytes": data}}}:
                turn.image(f"data:image/{kind};base64,{data}")
            case {"image": {"source": {"s3Location": {"uri": url}}}}:
                turn.image(url)
            case {"toolUse": {"toolUseId": id_, "name": name} as call}:
                turn.call(id_, name, call.get("input"))
            case {"toolResult": {"toolUseId": id_, "content": result}}:
                turn.result(id_, _turn("tool", result).content())
            case {"cachePoint": _} | {"reasoningContent": _}:
                pass
            case _:
                raise Fields(block).refusal()
    return turn
