"""Translates a request to Gemini, as Vertex AI and the Gemini API take it."""

from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.prepare.providers.fields import Fields, Turn, as_list, forcing, held_to, tool
from batchgen.records import InvalidRecord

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
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def translate(request: Fields) -> JsonObject:
    turns = [_turn(system, "system")] if (system := request.take("systemInstruction")) else []
    turns += map(_turn, as_list(request.take("contents")))
    body: JsonObject = {"messages": [message for turn in turns for message in turn.messages()]}
    config = request.inside("generationConfig")
    body |= request.renamed({"model": "model"}) | config.renamed(_SETTINGS)
    kind = config.take("responseMimeType")
    schema = config.take("responseJsonSchema") or _json_schema(config.take("responseSchema"))
    if schema and kind == "text/x.enum":
        body["structured_outputs"] = {"choice": schema["enum"]}
    elif schema or kind == "application/json":
        body["response_format"] = held_to(schema) if schema else {"type": "json_object"}
    return body | _tools(request)


def _turn(content: Any, role: str | None = None) -> Turn:
    given = content if isinstance(content, dict) else {"parts": {"text": content}}
    turn = Turn(role or ("assistant" if str(given.get("role")).lower() == "model" else "user"))
    for part in map(Fields, as_list(given["parts"])):
        if "text" in part:
            if not part.take("thought"):
                turn.text(part.take("text"))
        elif "inlineData" in part or "fileData" in part:
            file = Fields(part.take("inlineData") or part.take("fileData"))
            if not (kind := file.take("mimeType", "image/")).startswith("image/"):
                raise Fields({"type": kind}).refusal()
            turn.image(file.take("fileUri") or f"data:{kind};base64,{file.take('data')}")
        elif call := part.take("functionCall"):
            turn.call(call.get("id") or call["name"], call["name"], call.get("args"))
        elif result := part.take("functionResponse"):
            turn.result(result.get("id") or result["name"], jsontext.dumps(result["response"]))
        else:
            raise part.refusal()
    return turn


def _tools(request: Fields) -> JsonObject:
    tools = []
    for group in map(Fields, as_list(request.take("tools"))):
        for one in map(Fields, as_list(group.take("functionDeclarations"))):
            schema = one.take("parametersJsonSchema") or _json_schema(one.take("parameters"))
            tools.append(tool(one.take("name"), one.take("description"), schema))
        if others := group.unused():
            raise InvalidRecord(f"The tool `{others[0]}` runs only on Google's servers.")
    calling = request.inside("toolConfig").inside("functionCallingConfig")
    if allowed := calling.take("allowedFunctionNames"):
        tools = [one for one in tools if one["function"]["name"] in allowed]
    found: JsonObject = {"tools": tools} if tools else {}
    if choice := _MODES.get(calling.take("mode", "").upper()):
        is_one = choice == "required" and len(allowed or ()) == 1
        found["tool_choice"] = forcing(allowed[0]) if is_one else choice
    return found


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas are OpenAPI's, with types in capitals and counts as text."""
    if not isinstance(schema, dict):
        return schema
    fields = Fields(schema)
    found = {name: int(fields.take(name)) for name in _COUNTS if name in fields}
    inner: JsonObject = {}
    if kind := fields.take("type"):
        inner["type"] = [kind.lower(), "null"] if fields.take("nullable") else kind.lower()
    if properties := fields.take("properties"):
        order = [*fields.take("propertyOrdering", ()), *properties]
        inner["properties"] = {n: _json_schema(properties[n]) for n in order if n in properties}
    if "items" in fields:
        inner["items"] = _json_schema(fields.take("items"))
    if "anyOf" in fields:
        inner["anyOf"] = list(map(_json_schema, fields.take("anyOf")))
    return inner | found | {name: schema[name] for name in fields.unused()}
