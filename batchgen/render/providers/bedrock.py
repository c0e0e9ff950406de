"""Translates Bedrock's own bodies: Converse and Nova, Titan, and plain prompts such as Llama's."""

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.parameters import parsed
from batchgen.render.providers.fields import Fields, Turn, forcing, held_to, tool, with_prefill

_SETTINGS = {
    "maxTokens": "max_tokens",
    "maxNewTokens": "max_tokens",
    "maxTokenCount": "max_tokens",
    "max_gen_len": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
    "stop": "stop",
}
_BOOKKEEPING = ("requestMetadata", "performanceConfig", "serviceTier")
# Llama's, Mistral's and DeepSeek's.
_START_TOKENS = ("<|begin_of_text|>", "<s>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>")


def translate_converse(request: Fields) -> JsonObject:
    request.skip("schemaVersion", *_BOOKKEEPING)
    turns = [_turn("system", system)] if (system := request.each("system")) else []
    turns += [_turn(turn.need("role"), turn.each("content")) for turn in request.each("messages")]
    body: JsonObject = {"messages": [message for turn in turns for message in turn.messages()]}
    extra = request.inside("additionalModelRequestFields")
    for settings in (request.inside("inferenceConfig"), extra, extra.inside("inferenceConfig")):
        body |= settings.renamed(_SETTINGS)
    if wanted := request.inside("outputConfig").take("textFormat"):
        schema = wanted["structure"]["jsonSchema"]["schema"]
        body["response_format"] = held_to(parsed(schema, "jsonSchema.schema", "{"))
    return with_prefill(body | _tools(request.inside("toolConfig")))


def translate_text(request: Fields, usual_kind: str) -> JsonObject:
    """A `prompt` already holds its model's chat format. Titan's body is the same for vectors."""
    if "prompt" in request:
        body = {"prompt": request.take("prompt")} | request.renamed(_SETTINGS)
        has_start = body["prompt"].lstrip().startswith(_START_TOKENS)
        return body | {"add_special_tokens": False} if has_start else body
    text = request.take("inputText")
    if usual_kind == "embedding" and "textGenerationConfig" not in request:
        request.skip_if("normalize", True)
        request.skip_if("embeddingTypes", ["float"])
        return {"input": text} | request.renamed({"dimensions": "dimensions"})
    settings = request.inside("textGenerationConfig").renamed(_SETTINGS)
    return {"messages": [{"role": "user", "content": text}]} | settings


def _turn(role: str, blocks: list[Fields]) -> Turn:
    turn = Turn(role)
    for block in blocks:
        if "text" in block:
            turn.text(block.take("text"))
        elif "json" in block:
            turn.text(jsontext.dumps(block.take("json")))
        elif "image" in block:
            turn.image(_address(block.inside("image")))
        elif "toolUse" in block:
            call = block.inside("toolUse")
            turn.call(call.need("toolUseId"), call.need("name"), call.take("input"))
        elif "toolResult" in block:
            result = block.inside("toolResult")
            content = _turn("tool", result.each("content")).content()
            turn.result(result.need("toolUseId"), content, result.take("status") == "error")
        elif "cachePoint" not in block:
            raise block.refusal()
        block.skip("cachePoint")
    return turn


def _address(image: Fields) -> str:
    kind, source = image.take("format"), image.inside("source")
    if stored := source.take("s3Location"):
        return str(stored["uri"])
    return f"data:image/{kind};base64,{source.need('bytes')}"


def _tools(config: Fields) -> JsonObject:
    found: JsonObject = {}
    for one in config.each("tools"):
        if "toolSpec" in one:
            spec = one.inside("toolSpec")
            schema = parsed(spec.need("inputSchema")["json"], "inputSchema.json", "{")
            found.setdefault("tools", []).append(tool(spec, schema, spec.take("strict")))
        elif one.take("cachePoint") is None:
            raise one.refusal()
    choice = config.inside("toolChoice")
    choice.skip("auto")
    if "tool" in choice:
        found["tool_choice"] = forcing(choice.take("tool")["name"])
    elif choice.take("any") is not None:
        found["tool_choice"] = "required"
    return found
