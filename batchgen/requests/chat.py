"""Defines chat requests."""

import contextlib
import re
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests import python_repr
from batchgen.requests.answer_schema import with_inner_schemas
from batchgen.requests.base import PROBE_TEXT, VllmHandler, empty_prompt, require_text
from batchgen.requests.generation import Generation

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")


class Chat(Generation):
    name = "chat"
    endpoint = "/chat/completions"
    prompt_key = "messages"
    takes_images = True
    vllm = VllmHandler(
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
        "openai_serving_chat",
        "create_chat_completion",
    )

    def prompt_of_field(self, value: Any) -> str:
        return jsontext.as_text(value)

    def prompt_of_body(self, value: Any) -> list[JsonObject]:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = python_repr.parse(value)
        if not (isinstance(value, list) and all(map(_is_message, value))):
            raise InvalidRecord(
                '`messages` must be a list of {"role": ..., "content": ...} objects.'
            )
        # Every message begins with `role` and `content`, even if its content is null.
        return [
            {"role": message["role"], "content": message.get("content")} | _pruned(message)
            for message in value
        ]

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if images and messages:
            messages = _with_images(messages, images)
        elif isinstance(prompt, str):
            require_text(prompt)
        elif not any(map(_says_something, messages)) or _asks_nothing(messages):
            raise empty_prompt()
        if system:
            messages = with_system(messages, system)
        # Chat templates put the tools before the messages.
        tools = {"tools": params["tools"]} if "tools" in params else {}
        return {**tools, "messages": messages, **with_inner_schemas(params)}

    def probe_prompt(self, wants_json: bool) -> list[JsonObject]:
        messages = [{"role": "user", "content": PROBE_TEXT}]
        if wants_json:  # OpenAI takes `json_object` only if a message has the word "json"
            messages.insert(0, {"role": "system", "content": "Reply in json."})
        return messages

    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, Any]:
        message = choice.get("message") or {}
        return message, message.get("content")


def is_chat(value: Any) -> bool:
    """Tells a list of messages, also as JSON or as Python prints it, from any other prompt."""
    if isinstance(value, str):
        if not (_LIST_OF_OBJECTS.match(value) and "role" in value):
            return False
        with contextlib.suppress(ValueError):
            value = python_repr.parse(value)
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and turn.get("role") in ROLES for turn in value)


def with_system(prompt: Any, system: Any) -> list[JsonObject]:
    """Puts a system message first, unless the chat has one already."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if any(message.get("role") in ("system", "developer") for message in messages):
        return messages
    return [{"role": "system", "content": _pruned(system)}, *messages]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def _asks_nothing(messages: list[JsonObject]) -> bool:
    """Tells whether the chat ends with turns of the user's that are all empty."""
    for message in reversed(messages):
        if message["role"] != "user":
            break
        if _says_something(message):
            return False
    return bool(messages[-1]["role"] == "user")


def _pruned(value: Any) -> Any:
    """Drops the nulls that Parquet adds to a message, and decodes strings stored as bytes."""
    if isinstance(value, bytes):
        return str(value)
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_pruned(item) for item in value]
    return value


def _says_something(message: JsonObject) -> bool:
    content = message["content"]
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "text":
            part = part.get("text")
        if isinstance(part, str):
            part = part.strip()
        if part:
            return True
    # A key beyond `role` and `content`, such as `tool_calls`, says something too.
    return message["role"] != "user" and len(message) > 2


def _with_images(messages: list[JsonObject], images: list[JsonObject]) -> list[JsonObject]:
    """Puts the images before the content of the last message."""
    *earlier, last = messages
    content = last["content"] or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*earlier, last | {"content": [*images, *parts]}]
