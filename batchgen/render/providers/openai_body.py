"""Writes the parts of an OpenAI request body that every translation needs."""

from collections.abc import Callable
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.providers.fields import Fields

_ERROR = "Error: "


class Turn:
    """Gathers one turn. OpenAI puts its tool calls beside its content, and each result apart."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._parts: list[JsonObject] = []
        self._calls: list[JsonObject] = []
        self._results: list[JsonObject] = []

    def add_text(self, text: str) -> None:
        self._parts.append({"type": "text", "text": text})

    def add_image(self, url: str) -> None:
        self._parts.append({"type": "image_url", "image_url": {"url": url}})

    def add_call(self, id_: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": jsontext.dumps(arguments or {})}
        self._calls.append({"id": id_, "type": "function", "function": function})

    def add_result(self, id_: str, content: Any, is_error: bool = False) -> None:
        # OpenAI has no flag for an error, so only the text can tell the model.
        if is_error and isinstance(content, str):
            content = _ERROR + content
        elif is_error:
            content = [{"type": "text", "text": _ERROR}, *content]
        self._results.append({"role": "tool", "tool_call_id": id_, "content": content})

    def content(self) -> Any:
        if not self._parts:
            return ""
        if len(self._parts) == 1 and self._parts[0]["type"] == "text":
            return self._parts[0]["text"]
        return self._parts

    def messages(self) -> list[JsonObject]:
        """Returns a message for each tool result, and then one for the rest of the turn."""
        has_only_results = self._results and not (self._parts or self._calls)
        if has_only_results:
            return self._results
        message = {"role": self._role, "content": self.content()}
        if self._calls:
            message["tool_calls"] = self._calls
        return [*self._results, message]


def function_tool(declaration: Fields, schema: Any, strict: bool | None) -> JsonObject:
    function = {
        "name": declaration.require("name"),
        "description": declaration.take("description"),
        "parameters": schema,
        "strict": strict,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def named_tool_choice(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Any) -> JsonObject:
    """Returns a `response_format`."""
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def with_prefill(body: JsonObject) -> JsonObject:
    """To Anthropic and Bedrock, a last turn of the assistant's is the start of the answer."""
    if body["messages"] and body["messages"][-1]["role"] == "assistant":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def take_messages(
    request: Fields, read_turn: Callable[[str, list[Fields]], Turn]
) -> list[JsonObject]:
    """Reads `system` and `messages`, which Anthropic and Bedrock lay out alike."""
    messages: list[JsonObject] = []
    if system := request.take_objects("system"):
        messages += read_turn("system", system).messages()
    for turn in request.take_objects("messages"):
        role = turn.require("role")
        messages += read_turn(role, turn.take_objects("content")).messages()
    return messages
