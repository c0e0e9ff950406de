"""Translates a request to Gemini, as Vertex AI and the Gemini API take it."""

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers.fields import Fields, unsupported
from batchgen.render.providers.gemini_schemas import json_schema
from batchgen.render.providers.openai_body import (
    Turn,
    function_tool,
    named_tool_choice,
    schema_format,
)

_SETTINGS = {
    "maxOutputTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "candidateCount": "n",
    "stopSequences": "stop",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
    "seed": "seed",
    "responseLogprobs": "logprobs",
    "logprobs": "top_logprobs",
}
_TOOL_CHOICES = {"AUTO": "auto", "VALIDATED": "auto", "ANY": "required", "NONE": "none"}
_BLOCKS_NOTHING = ("BLOCK_NONE", "OFF")
_ROLES = {"model": "assistant", "assistant": "assistant", "system": "system"}


def translate(request: Fields) -> JsonObject:
    request.skip("labels")
    for setting in request.take_objects("safetySettings"):
        if setting.take("threshold") not in _BLOCKS_NOTHING:
            raise unsupported("safetySettings")
        setting.skip("category", "method")
    messages: list[JsonObject] = []
    for content in request.take_objects("systemInstruction"):
        messages += _turn(content, role="system").messages()
    for content in request.take_objects("contents"):
        messages += _turn(content).messages()
    body: JsonObject = {"messages": messages}

    config = request.take_object("generationConfig")
    config.skip_if("responseModalities", ["TEXT"])
    thinking = config.take_object("thinkingConfig")
    thinking.skip_if("thinkingBudget", 0)
    thinking.skip_if("includeThoughts", False)
    body |= request.take_renamed({"model": "model"})
    body |= config.take_renamed(_SETTINGS)
    body |= _format(config)
    body |= _tools(request)
    return body


def _turn(content: Fields, role: str | None = None) -> Turn:
    given_role = content.take("role", "").lower()
    if "parts" not in content and "text" not in content:
        raise KeyError("parts")
    turn = Turn(role or _ROLES.get(given_role, "user"))
    parts = [content] if "text" in content else content.take_objects("parts")
    for part in parts:
        part.skip("thoughtSignature")
        if "text" in part:
            part.skip_if("thought", False)
            turn.add_text(part.take("text"))
        elif "inlineData" in part or "fileData" in part:
            file = part.take_object("inlineData" if "inlineData" in part else "fileData")
            file.skip("displayName")
            mime_type = file.take("mimeType", "image/")
            if not mime_type.startswith("image/"):
                raise unsupported(mime_type)
            url = file.take("fileUri") or f"data:{mime_type};base64,{file.require('data')}"
            turn.add_image(url)
        elif "functionCall" in part:
            call = part.take_object("functionCall")
            name = call.require("name")
            turn.add_call(call.take("id") or name, name, call.take("args"))
        elif "functionResponse" in part:
            result = part.take_object("functionResponse")
            name = result.take("name")
            call_id = result.take("id") or name
            turn.add_result(call_id, jsontext.dumps(result.require("response")))
        else:
            raise part.refusal()
    return turn


def _format(config: Fields) -> JsonObject:
    mime_type = config.take("responseMimeType") or "text/plain"
    schema = config.take("responseJsonSchema") or json_schema(config.take("responseSchema"))
    if schema and mime_type == "text/x.enum":
        choices = [str(value) for value in schema["enum"] if value is not None]
        return {"structured_outputs": {"choice": choices}}
    if schema:
        return {"response_format": schema_format(schema)}
    if mime_type == "application/json":
        return {"response_format": {"type": "json_object"}}
    if mime_type != "text/plain":
        raise unsupported(f"responseMimeType: {mime_type}")
    return {}


def _tools(request: Fields) -> JsonObject:
    calling = request.take_object("toolConfig").take_object("functionCallingConfig")
    mode = calling.take("mode", "").upper()
    strict = True if mode == "VALIDATED" else None
    tools = []
    for group in request.take_objects("tools"):
        for function in group.take_objects("functionDeclarations"):
            schema = function.take("parametersJsonSchema")
            if not schema:
                schema = json_schema(function.take("parameters"))
            tools.append(function_tool(function, schema, strict))
        if built_in_tools := group.names():
            raise InvalidRecord(f"The tool `{built_in_tools[0]}` runs only on Google's servers.")
    allowed = calling.take("allowedFunctionNames")
    if allowed:
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    params: JsonObject = {"tools": tools} if tools else {}

    if mode == "ANY" and allowed and len(allowed) == 1:
        params["tool_choice"] = named_tool_choice(allowed[0])
    elif mode not in ("", "MODE_UNSPECIFIED"):
        params["tool_choice"] = _TOOL_CHOICES[mode]
    return params
