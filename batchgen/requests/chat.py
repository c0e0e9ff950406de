"""Defines chat requests."""

import contextlib
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests.base import PROBE_TEXT, VllmHandler, require_text, text_of
from batchgen.requests.generation import Generation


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
                value = jsontext.parse(value)
        if not isinstance(value, list) or not all(
            isinstance(message, dict) and isinstance(message.get("role"), str) for message in value
        ):
            raise InvalidRecord(
                '`messages` must be a list of {"role": ..., "content": ...} objects.'
            )
        return [{"role": m["role"], "content": m.get("content")} | _pruned(m) for m in value]

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if images and messages:
            messages = _with_images(messages, images)
        elif isinstance(prompt, str):
            require_text(prompt)
        elif not any(map(_says_something, messages)):
            require_text("")
        if system and not any(m.get("role") in ("system", "developer") for m in messages):
            messages = [{"role": "system", "content": system}, *messages]
        # Chat templates put the tools before the messages.
        tools = {"tools": params["tools"]} if "tools" in params else {}
        return {**tools, "messages": messages, **params}

    def probe_prompt(self, wants_json: bool) -> list[JsonObject]:
        """OpenAI takes `json_object` only if a message has the word."""
        hint = [{"role": "system", "content": "Reply in json."}] * wants_json
        return [*hint, {"role": "user", "content": PROBE_TEXT}]

    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, str | None]:
        return choice["message"], text_of(choice["message"].get("content"))


def _pruned(value: Any) -> Any:
    """Drops the nulls that Parquet adds to a message, and decodes strings stored as bytes."""
    if isinstance(value, bytes):
        return str(value)
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    return [_pruned(item) for item in value] if isinstance(value, list) else value


def _says_something(message: JsonObject) -> bool:
    content = message["content"]
    return bool(content.strip() if isinstance(content, str) else content or len(message) > 2)


def _with_images(messages: list[JsonObject], images: list[JsonObject]) -> list[JsonObject]:
    *earlier, last = messages
    content = last["content"] or []
    text = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*earlier, last | {"content": [*images, *text]}]
