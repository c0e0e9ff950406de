"""Checks tool calls against their request's tools and `tool_choice`, which a server may ignore.

A chat puts a tool's name under `function`, and the Responses API beside its `type`.
"""

from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.jsontext import JsonObject

FIELDS = frozenset({"tool_choice", "function_call"})  # by which a call can be required
_REQUIRING = ("required", "any")  # the second is Mistral's word


def calls_in(message: JsonObject) -> list[JsonObject]:
    if calls := message.get("tool_calls"):
        return list(calls)
    if call := message.get("function_call"):
        return [call]
    return []


def write_arguments_as_json(message: JsonObject) -> None:
    """Some servers give an object, or nothing at all for a tool that has no parameters."""
    for call in calls_in(message):
        function = _unwrapped(call)
        if "function" not in call and "arguments" not in function:
            continue  # a kind of tool that takes something else
        arguments = function.get("arguments")
        if isinstance(arguments, dict):
            function["arguments"] = jsontext.dumps(arguments)
        elif _is_blank(arguments):
            function["arguments"] = "{}"


def is_call_required(body: JsonObject) -> bool:
    choice = _tool_choice(body)
    if choice is None or not _tools(body):
        return False
    if isinstance(choice, dict):
        is_optional = _unwrapped(choice).get("mode") == "auto"
        return not is_optional and choice.get("type") not in ("auto", "none")
    return choice in _REQUIRING


def problem_with(calls: list[JsonObject], body: JsonObject, *, is_cut: bool) -> str | None:
    """Returns why the calls are `bad_output`, or None if they are good."""
    if _tool_choice(body) == "none":
        return "The answer calls a tool, though tool_choice is none."
    allowed = _allowed_names(body)
    for call in map(_unwrapped, calls):
        if is_cut and _is_blank(call.get("arguments")):
            return "The answer was cut before a tool call's arguments."
        if not _is_json(call.get("arguments")):
            return "A tool call's arguments are not valid JSON."
        if allowed and "name" in call and call["name"] not in allowed:
            called = str(call["name"])[:100]
            names = ", ".join(allowed)[:300]
            return f"The answer calls the tool `{called}`, and the request allows only: {names}."
    return None


def _tool_choice(body: JsonObject) -> Any:
    return body.get("tool_choice") or body.get("function_call")


def _tools(body: JsonObject) -> Any:
    return body.get("tools") or body.get("functions")


def _allowed_names(body: JsonObject) -> list[str]:
    """If a request names no tool, any call is allowed: its server may have tools of its own."""
    return _names(_tool_choice(body)) or _names(_tools(body))


def _names(tools: Any) -> list[str]:
    """Takes a tool, a list of them, or a group that has its own `tools`."""
    if isinstance(tools, list):
        names = []
        for item in tools:
            names += _names(item)
        return names
    if not isinstance(tools, dict):
        return []
    tool = _unwrapped(tools)
    if "tools" in tool:
        return _names(tool["tools"])
    if tool.get("name"):
        return [str(tool["name"])]
    return []


def _unwrapped(wrapped: JsonObject) -> JsonObject:
    for key in ("function", "custom", "allowed_tools"):
        if isinstance(inner := wrapped.get(key), dict):
            return inner
    return wrapped


def _is_blank(arguments: Any) -> bool:
    return arguments is None or (isinstance(arguments, str) and not arguments.strip())


def _is_json(arguments: Any) -> bool:
    if not isinstance(arguments, str):
        return True
    try:
        msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
