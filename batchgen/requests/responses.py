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
_SERVER_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
_SAME_IN_CHAT = {"model", "temperature", "top_p", "seed", "user", "response_format", *LENGTH_KEYS}
_BOOKKEEPING = {"store", "metadata"}


class Responses(Chat):
    name = "responses"
    endpoint = "/responses"
    prompt_key = "input"
    is_task = False
    takes_images = False
    parameters = frozenset(
        {
            "instructions",
            "max_output_tokens",
            "text",
            "reasoning",
            "include",
            "truncation",
            *_BOOKKEEPING,
        }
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
        text = body.get("text")
        if isinstance(text, dict) and isinstance(text.get("format"), dict):
            schema = dict(text["format"])
            response_format = {"type": schema.pop("type", "text")}
            if schema:
                response_format["json_schema"] = schema
            body["response_format"] = response_format
            body["text"] = {key: value for key, value in text.items() if key != "format"}
        return body.pop("input", None)

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        require_text(prompt)
        body: JsonObject = {}
        if instructions := params.get("instructions") or system:
            body["instructions"] = instructions
        body["input"] = prompt
        return body | with_inner_schemas(params)

    def as_sent(self, body: JsonObject) -> JsonObject:
        chat_names = ("response_format", *LENGTH_KEYS)
        sent = {key: value for key, value in body.items() if key not in chat_names}
        if limit := max_tokens(body):
            sent["max_output_tokens"] = limit
        response_format = body.get("response_format")
        if isinstance(response_format, dict):
            schema = response_format.get("json_schema", {})
            text_format = {"type": response_format.get("type")} | schema
            sent["text"] = body.get("text", {}) | {"format": text_format}
        return sent

    def probes(self, params: JsonObject) -> list[JsonObject]:
        return [{"input": PROBE_TEXT, "max_tokens": 16}]  # OpenAI takes no less

    def choice_count(self, body: JsonObject) -> int:
        return 1

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        if response["status"] not in ("completed", "incomplete"):
            raise ValueError
        message = _message_in(response)
        reason = "tool_calls" if message["tool_calls"] else "stop"
        if any(item.get("status") == "incomplete" for item in (response, *response["output"])):
            incomplete_details = response.get("incomplete_details") or {}
            reason = incomplete_details.get("reason", "max_output_tokens")
        usage = response.get("usage") or {}
        chat_response = {
            "choices": [{"message": message, "finish_reason": reason}],
            "usage": {"completion_tokens_details": usage.get("output_tokens_details")},
        }
        has_server_call = any(item["type"] in _SERVER_CALLS for item in response["output"])
        if has_server_call and not message["tool_calls"]:  # that call has met `tool_choice`
            body = body | {"tool_choice": "auto"}
        result = super().read_answer(result, body, chat_response)
        result.response = jsontext.dumps(response)
        return result


def _message_in(response: JsonObject) -> JsonObject:
    """Gathers a response's items into one message of a chat."""
    items = response["output"]

    def joined(item_type: str, part_type: str, key: str) -> str | None:
        texts = []
        for item in items:
            if item["type"] != item_type:
                continue
            for part in item.get("content") or ():
                if part["type"] == part_type:
                    texts.append(part[key])
        return "".join(texts) if texts else None

    return {
        "role": "assistant",
        "content": joined("message", "output_text", "text"),
        "refusal": joined("message", "refusal", "refusal"),
        "reasoning": joined("reasoning", "reasoning_text", "text"),
        "tool_calls": [
            item
            for item in items
            if item["type"].endswith("_call") and item["type"] not in _SERVER_CALLS
        ],
    }


def as_chat(body: JsonObject) -> JsonObject | None:
    """Returns the chat that means the same, if the request is no more than turns of text."""
    other_keys = body.keys() - _SAME_IN_CHAT - _BOOKKEEPING - {"instructions", "input"}
    if any(body[key] for key in other_keys):
        return None
    turns = body["input"] if isinstance(body["input"], list) else [_turn("user", body["input"])]
    messages = []
    if body.get("instructions"):
        messages.append(_turn("system", body["instructions"]))
    for turn in turns:
        if not (isinstance(turn, dict) and isinstance(turn.get("content"), str)):
            return None
        messages.append(_turn(turn.get("role"), turn["content"]))
    params = {key: value for key, value in body.items() if key in _SAME_IN_CHAT}
    return {"messages": messages} | params


def from_chat(chat: JsonObject) -> JsonObject:
    """Turns the reply to a chat from `as_chat` into a reply of the Responses API."""
    (choice,) = chat["choices"]
    usage = chat["usage"]
    ending = ending_of(choice["finish_reason"])
    message = choice["message"]
    if ending is None:
        status = "failed"
    elif ending.is_cut:
        status = "incomplete"
    else:
        status = "completed"

    output = []
    if thought := message.get("reasoning"):
        content = [{"type": "reasoning_text", "text": thought}]
        output.append({"id": _id("rs"), "type": "reasoning", "summary": [], "content": content})
    text: JsonObject = {"type": "output_text", "text": message["content"] or "", "annotations": []}
    answer: JsonObject = {
        "id": _id("msg"),
        "type": "message",
        "status": status,
        "role": "assistant",
        "content": [text],
    }
    output.append(answer)

    prompt_details = usage.get("prompt_tokens_details") or {}
    completion_details = usage.get("completion_tokens_details") or {}
    cached_tokens = prompt_details.get("cached_tokens") or 0
    reasoning_tokens = completion_details.get("reasoning_tokens") or 0
    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": chat["created"],
        "model": chat["model"],
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "none",
        "tools": [],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        },
    }


def _turn(role: Any, content: Any) -> JsonObject:
    return {"role": role, "content": content}


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"
