"""Translates a request to Gemini, as Vertex AI and the Gemini API take it."""

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.providers.fields import Fields, Turn, forcing, held_to, tool, uncarried
from batchgen.render.providers.gemini_schemas import json_schema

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
_MODES = {"AUTO": "auto", "VALIDATED": "auto", "ANY": "required", "NONE": "none"}
_BLOCKS_NOTHING = ("BLOCK_NONE", "OFF")
_ROLES = {"model": "assistant", "assistant": "assistant", "system": "system"}


def translate(request: Fields) -> JsonObject:
    request.skip("labels")
    for setting in request.each("safetySettings"):
        if setting.take("threshold") not in _BLOCKS_NOTHING:
            raise uncarried("safetySettings")
        setting.skip("category", "method")
    turns = [_turn(system, "system") for system in request.each("systemInstruction")]
    turns += map(_turn, request.each("contents"))
    body: JsonObject = {"messages": [message for turn in turns for message in turn.messages()]}
    config = request.inside("generationConfig")
    config.skip_if("responseModalities", ["TEXT"])
    thinking = config.inside("thinkingConfig")
    thinking.skip_if("thinkingBudget", 0)
    thinking.skip_if("includeThoughts", False)
    body |= request.renamed({"model": "model"}) | config.renamed(_SETTINGS)
    return body | _format(config) | _tools(request)


def _turn(content: Fields, role: str | None = None) -> Turn:
    given = content.take("role", "").lower()
    if "parts" not in content and "text" not in content:
        raise KeyError("parts")
    turn = Turn(role or _ROLES.get(given, "user"))
    for part in [content] if "text" in content else content.each("parts"):
        part.skip("thoughtSignature")
        if "text" in part:
            part.skip_if("thought", False)
            turn.text(part.take("text"))
        elif "inlineData" in part or "fileData" in part:
            file = part.inside("inlineData" if "inlineData" in part else "fileData")
            file.skip("displayName")
            if not (kind := file.take("mimeType", "image/")).startswith("image/"):
                raise uncarried(kind)
            turn.image(file.take("fileUri") or f"data:{kind};base64,{file.need('data')}")
        elif "functionCall" in part:
            call = part.inside("functionCall")
            name = call.need("name")
            turn.call(call.take("id") or name, name, call.take("args"))
        elif "functionResponse" in part:
            result = part.inside("functionResponse")
            name = result.take("name")
            turn.result(result.take("id") or name, jsontext.dumps(result.need("response")))
        else:
            raise part.refusal()
    return turn


def _format(config: Fields) -> JsonObject:
    kind = config.take("responseMimeType") or "text/plain"
    schema = config.take("responseJsonSchema") or json_schema(config.take("responseSchema"))
    if schema and kind == "text/x.enum":
        return {"structured_outputs": {"choice": [str(v) for v in schema["enum"] if v is not None]}}
    if schema or kind == "application/json":
        return {"response_format": held_to(schema) if schema else {"type": "json_object"}}
    if kind != "text/plain":
        raise uncarried(f"responseMimeType: {kind}")
    return {}


def _tools(request: Fields) -> JsonObject:
    calling = request.inside("toolConfig").inside("functionCallingConfig")
    mode, tools = calling.take("mode", "").upper(), []
    for group in request.each("tools"):
        for one in group.each("functionDeclarations"):
            schema = one.take("parametersJsonSchema") or json_schema(one.take("parameters"))
            tools.append(tool(one, schema, mode == "VALIDATED" or None))
        if others := group.names():
            raise InvalidRecord(f"The tool `{others[0]}` runs only on Google's servers.")
    if allowed := calling.take("allowedFunctionNames"):
        tools = [one for one in tools if one["function"]["name"] in allowed]
    found: JsonObject = {"tools": tools} if tools else {}
    if mode not in ("", "MODE_UNSPECIFIED"):
        is_one = mode == "ANY" and len(allowed or ()) == 1
        found["tool_choice"] = forcing(allowed[0]) if is_one else _MODES[mode]
    return found
