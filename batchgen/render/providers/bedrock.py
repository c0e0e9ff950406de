"""Translates Bedrock's own bodies: Converse and Nova, Titan, and plain prompts such as Llama's."""

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.parameters import parse_if_json
from batchgen.render.providers.fields import Fields
from batchgen.render.providers.openai_body import (
    Turn,
    function_tool,
    named_tool_choice,
    schema_format,
    take_messages,
    with_prefill,
)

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
    body: JsonObject = {"messages": take_messages(request, _turn)}

    extra = request.take_object("additionalModelRequestFields")
    config = request.take_object("inferenceConfig")
    extra_config = extra.take_object("inferenceConfig")
    for settings in (config, extra, extra_config):  # the later ones win
        body |= settings.take_renamed(_SETTINGS)
    if text_format := request.take_object("outputConfig").take("textFormat"):
        schema = text_format["structure"]["jsonSchema"]["schema"]
        body["response_format"] = schema_format(parse_if_json(schema, "jsonSchema.schema", "{"))
    body |= _tools(request.take_object("toolConfig"))
    return with_prefill(body)


def translate_text(request: Fields, job_task: str) -> JsonObject:
    """Translates a body that has one text, under `prompt` or under Titan's `inputText`."""
    if "prompt" in request:  # which is already in its model's chat format, so it is a completion
        prompt = request.take("prompt")
        body = {"prompt": prompt} | request.take_renamed(_SETTINGS)
        if prompt.lstrip().startswith(_START_TOKENS):
            body["add_special_tokens"] = False
        return body

    # Titan's body can look the same for an embedding and for a chat, so the job's task decides.
    text = request.take("inputText")
    if job_task == "embedding" and "textGenerationConfig" not in request:
        request.skip_if("normalize", True)
        request.skip_if("embeddingTypes", ["float"])
        return {"input": text} | request.take_renamed({"dimensions": "dimensions"})
    settings = request.take_object("textGenerationConfig").take_renamed(_SETTINGS)
    return {"messages": [{"role": "user", "content": text}]} | settings


def _turn(role: str, blocks: list[Fields]) -> Turn:
    turn = Turn(role)
    for block in blocks:
        if "text" in block:
            turn.add_text(block.take("text"))
        elif "json" in block:
            turn.add_text(jsontext.dumps(block.take("json")))
        elif "image" in block:
            turn.add_image(_image_url(block.take_object("image")))
        elif "toolUse" in block:
            call = block.take_object("toolUse")
            turn.add_call(call.require("toolUseId"), call.require("name"), call.take("input"))
        elif "toolResult" in block:
            result = block.take_object("toolResult")
            content = _turn("tool", result.take_objects("content")).content()
            call_id = result.require("toolUseId")
            turn.add_result(call_id, content, is_error=result.take("status") == "error")
        elif "cachePoint" not in block:
            raise block.refusal()
        block.skip("cachePoint")
    return turn


def _image_url(image: Fields) -> str:
    image_format = image.take("format")
    source = image.take_object("source")
    if location := source.take("s3Location"):
        return str(location["uri"])
    return f"data:image/{image_format};base64,{source.require('bytes')}"


def _tools(config: Fields) -> JsonObject:
    tools = []
    for tool in config.take_objects("tools"):
        if "toolSpec" in tool:
            spec = tool.take_object("toolSpec")
            schema = parse_if_json(spec.require("inputSchema")["json"], "inputSchema.json", "{")
            tools.append(function_tool(spec, schema, spec.take("strict")))
        elif tool.take("cachePoint") is None:
            raise tool.refusal()
    params: JsonObject = {"tools": tools} if tools else {}

    choice = config.take_object("toolChoice")
    choice.skip("auto")
    if "tool" in choice:
        params["tool_choice"] = named_tool_choice(choice.take("tool")["name"])
    elif choice.take("any") is not None:
        params["tool_choice"] = "required"
    return params
