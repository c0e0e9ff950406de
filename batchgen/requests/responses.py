"""Defines batch lines for OpenAI's Responses API.

A stored body names its length and its format as a chat does, so that the job's own settings and
`retry --param` apply to it. `as_sent` gives them their names back.
"""

import uuid
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS, InvalidRecord, Result, max_tokens
from batchgen.requests.answer_schema import with_inner_schemas
from batchgen.requests.base import PROBE_TEXT, VllmHandler, require_text
from batchgen.requests.chat import Chat
from batchgen.requests.endings import ending_of

# The server makes these calls itself, on its way to an answer.
_OWN_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
# These mean the same in a chat.
_SHARED = {"model", "temperature", "top_p", "seed", "user", "response_format", *LENGTH_KEYS}
_IDLE = {"store", "metadata"}


class Responses(Chat):
    name = "responses"
    endpoint = "/responses"
    prompt_key = "input"
    is_task = False
    takes_images = False
    parameters = frozenset(
        {"instructions", "max_output_tokens", "text", "reasoning", "include", "truncation", *_IDLE}
    )
    vllm = VllmHandler(
        "vllm.entrypoints.openai.responses.protocol:ResponsesRequest",
        "openai_serving_responses",
        "create_responses",
    )

    def prompt_of_line(self, body: JsonObject) -> Any:
        if body.pop("background", None) or body.get("previous_response_id"):
            raise InvalidRecord("`background` and `previous_response_id` do not suit a batch.")
        if "max_output_tokens" in body:
            body["max_tokens"] = body.pop("max_output_tokens")
        if isinstance(text := body.get("text"), dict) and isinstance(text.get("format"), dict):
            schema = dict(text["format"])
            kind = schema.pop("type", "text")
            body["response_format"] = {"type": kind} | ({"json_schema": schema} if schema else {})
            body["text"] = {key: value for key, value in text.items() if key != "format"}
        return body.pop("input", None)

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        require_text(prompt)
        instructions = params.get("instructions") or system
        first = {"instructions": instructions} if instructions else {}
        return first | {"input": prompt} | with_inner_schemas(params)

    def as_sent(self, body: JsonObject) -> JsonObject:
        sent = {k: v for k, v in body.items() if k not in ("response_format", *LENGTH_KEYS)}
        if limit := max_tokens(body):
            sent["max_output_tokens"] = limit
        if isinstance(wanted := body.get("response_format"), dict):
            format_ = {"type": wanted.get("type")} | wanted.get("json_schema", {})
            sent["text"] = body.get("text", {}) | {"format": format_}
        return sent

    def probes(self, params: JsonObject) -> list[JsonObject]:
        return [{"input": PROBE_TEXT, "max_tokens": 16}]  # OpenAI takes no less

    def choice_count(self, body: JsonObject) -> int:
        return 1

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        if response["status"] not in ("completed", "incomplete"):
            raise ValueError
        message = message_in(response)
        ended = "tool_calls" if message["tool_calls"] else "stop"
        if any(one.get("status") == "incomplete" for one in (response, *response["output"])):
            ended = (response.get("incomplete_details") or {}).get("reason", "max_output_tokens")
        details = (response.get("usage") or {}).get("output_tokens_details")
        as_chat = {
            "choices": [{"message": message, "finish_reason": ended}],
            "usage": {"completion_tokens_details": details},
        }
        has_own_call = any(item["type"] in _OWN_CALLS for item in response["output"])
        if has_own_call and not message["tool_calls"]:  # that call has met `tool_choice`
            body = body | {"tool_choice": "auto"}
        result = super().read_answer(result, body, as_chat)
        result.response = jsontext.dumps(response)
        return result


def message_in(response: JsonObject) -> JsonObject:
    """Gathers a response's items into one message of a chat."""
    items = response["output"]

    def joined(item_type: str, part_type: str, key: str) -> str | None:
        parts = (
            p for item in items if item["type"] == item_type for p in item.get("content") or ()
        )
        texts = [part[key] for part in parts if part["type"] == part_type]
        return "".join(texts) if texts else None

    return {
        "role": "assistant",
        "content": joined("message", "output_text", "text"),
        "refusal": joined("message", "refusal", "refusal"),
        "reasoning": joined("reasoning", "reasoning_text", "text"),
        "tool_calls": [
            item
            for item in items
            if item["type"].endswith("_call") and item["type"] not in _OWN_CALLS
        ],
    }


def as_chat(body: JsonObject) -> JsonObject | None:
    """Returns the chat that means the same, if the request is no more than turns of text."""
    rest = body.keys() - _SHARED - _IDLE - {"instructions", "input"}
    if any(body[key] for key in rest):
        return None
    turns = body["input"] if isinstance(body["input"], list) else [_turn("user", body["input"])]
    if not all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in turns):
        return None
    system = [_turn("system", body["instructions"])] if body.get("instructions") else []
    messages = [*system, *(_turn(turn.get("role"), turn["content"]) for turn in turns)]
    return {"messages": messages} | {key: body[key] for key in body if key in _SHARED}


def from_chat(chat: JsonObject) -> JsonObject:
    """Writes the answer to such a chat as a response."""
    (choice,), usage = chat["choices"], chat["usage"]
    ending, message = ending_of(choice["finish_reason"]), choice["message"]
    is_cut = bool(ending and ending.is_cut)
    status = "incomplete" if is_cut else "completed" if ending else "failed"
    output = []
    if thought := message.get("reasoning"):
        content = [{"type": "reasoning_text", "text": thought}]
        output.append({"id": _id("rs"), "type": "reasoning", "summary": [], "content": content})
    said: list[JsonObject] = [
        {"type": "output_text", "text": message["content"] or "", "annotations": []}
    ]
    output.append(
        {"id": _id("msg"), "type": "message", "status": status} | _turn("assistant", said)
    )
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    reasoned = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": chat["created"],
        "model": chat["model"],
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "none",
        "tools": [],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoned},
            "total_tokens": usage["total_tokens"],
        },
    }


def _turn(role: Any, content: Any) -> JsonObject:
    return {"role": role, "content": content}


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"
