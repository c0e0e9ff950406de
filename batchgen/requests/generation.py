"""Holds what chats and completions have in common: the model writes the answer."""

from abc import abstractmethod
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import (
    CUT_BY_CONTEXT,
    CUT_BY_LIMIT,
    LENGTH_KEYS,
    ErrorCode,
    Result,
    max_tokens,
)
from batchgen.requests import answer_schema
from batchgen.requests.base import PROBE_TEXT, Kind, count_of, text_of, without_middle

# These are TGI's own words for a natural end.
_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}
# A token's text is in a row twice: in its column, and in the response.
_TOKEN_BYTES = 8
_LOGPROB_BYTES = 80
_USUAL_MOST_TOKENS = 2048


class Generation(Kind):
    takes_chats = True

    @abstractmethod
    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, str | None]:
        """Returns the object that holds a choice's text, and that text."""

    def probe_prompt(self, wants_json: bool) -> Any:
        return PROBE_TEXT

    def probes(self, params: JsonObject) -> list[JsonObject]:
        """A reasoning model may refuse a tiny limit, so the last has the job's own."""
        prompt = {self.prompt_key: self.probe_prompt(answer_schema.schema_of(params) == {})}
        own = {key: params[key] for key in LENGTH_KEYS if key in params}
        return [prompt | {"max_tokens": 1}, prompt | {"max_completion_tokens": 16}, prompt | own]

    def is_deterministic(self, params: JsonObject) -> bool:
        return params.get("temperature") == 0

    def answer_tokens(self, params: JsonObject) -> int | None:
        return max_tokens(params)

    def answer_count(self, body: JsonObject) -> int:
        return max(count_of(body.get("n"), 1), count_of(body.get("best_of"), 1))

    def answer_bytes(self, params: JsonObject) -> int:
        tokens = count_of(max_tokens(params), _USUAL_MOST_TOKENS) * count_of(params.get("n"), 1)
        logprobs = count_of(params.get("logprobs"), 0) + count_of(params.get("top_logprobs"), 0)
        return tokens * (_TOKEN_BYTES + _LOGPROB_BYTES * logprobs)

    def cut(self, text: str, length: int) -> str:
        return without_middle(text, length)

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        first, *others = choices = response["choices"]
        message, result.text = self.read_choice(first)
        reason = text_of(first.get("finish_reason"))
        if reason in ("abort", "error") or not (result.text or reason or len(message) > 2):
            raise ValueError
        if others:
            result.texts = [self.read_choice(choice)[1] for choice in choices]
            reason = "length" if any(map(_was_cut, others)) else reason
        result.reasoning = _reasoning(message)
        result.finish_reason = reason and _FINISH_REASONS.get(reason, reason)
        result.response = jsontext.dumps(response)
        schema = answer_schema.schema_of(body)
        if reason == "length" and _lacked_room(body, result, len(choices)):
            result.error_message = CUT_BY_CONTEXT
        if schema is not None or reason != "stop" or others or not result.text:
            for choice in choices:
                message, text = self.read_choice(choice)
                problem = _withheld(choice, message) or _unfinished(
                    choice, message, text or "", schema, _reasoned(response)
                )
                if problem:
                    cause = f" {result.error_message or CUT_BY_LIMIT}" * _was_cut(choice)
                    return result.with_error(ErrorCode.BAD_OUTPUT, problem + cause)
        return result


def _was_cut(choice: JsonObject) -> bool:
    return choice.get("finish_reason") == "length"


def _lacked_room(body: JsonObject, result: Result, choices: int) -> bool:
    """Of several answers only the sum is known, so one at `max_tokens` may be in it."""
    limit, written = max_tokens(body), result.completion_tokens
    return limit is None or (written is not None and written < limit + choices - 1 and limit > 0)


def _withheld(choice: JsonObject, message: JsonObject) -> str | None:
    if refusal := message.get("refusal"):
        return f"The model refused: {refusal}"
    if choice.get("finish_reason") in ("content_filter", "refusal"):
        return f"The server withheld the answer ({choice['finish_reason']})."
    return None


def _unfinished(
    choice: JsonObject, message: JsonObject, text: str, schema: Any, reasoned: bool
) -> str | None:
    if message.get("tool_calls") or message.get("function_call"):
        return None
    only_thought = (reasoned or _reasoning(message)) and not text.strip()
    open_thought = text.lstrip().startswith("<think>") and "</think>" not in text
    if _was_cut(choice) and (open_thought or only_thought):
        return "The answer was cut while the model was still reasoning."
    if only_thought:
        return "The model reasoned, and then gave no answer."
    violation = schema is not None and answer_schema.violation(text, schema)
    if violation and _was_cut(choice):
        return "The answer was cut before its JSON was complete."
    return f"The answer {violation}." if violation else None


def _reasoned(response: JsonObject) -> bool:
    """A hosted model's reasoning shows only in its usage."""
    details = (response.get("usage") or {}).get("completion_tokens_details") or {}
    return bool(details.get("reasoning_tokens"))


def _reasoning(message: JsonObject) -> str | None:
    return text_of(message.get("reasoning") or message.get("reasoning_content"))
