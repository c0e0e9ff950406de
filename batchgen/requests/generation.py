"""Holds what chats and completions have in common: the model writes the answer."""

from abc import abstractmethod
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Result, max_tokens
from batchgen.requests import answer_schema
from batchgen.requests.base import PROBE_TEXT, Kind, count_of, text_of

# These are TGI's own words for a natural end.
_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}
# A token's text is in a row twice: in its column, and in the response.
_TOKEN_BYTES = 8
_LOGPROB_BYTES = 80
_USUAL_MOST_TOKENS = 2048


class Generation(Kind):
    @abstractmethod
    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, str | None]:
        """Returns the object that holds a choice's text, and that text."""

    def probe_prompt(self) -> Any:
        return PROBE_TEXT

    def probes(self) -> list[JsonObject]:
        prompt = {self.prompt_key: self.probe_prompt()}
        return [prompt | {"max_tokens": 1}, prompt | {"max_completion_tokens": 16}]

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
        """Drops the middle, because instructions sit at either end of a prompt."""
        head = (length + 1) // 2
        return text[:head] + text[len(text) - (length - head) :]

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
        if schema is not None or reason == "length":
            for choice in choices:
                message, text = self.read_choice(choice)
                if problem := _problem(message, text or "", _was_cut(choice), schema):
                    return result.with_error(ErrorCode.BAD_OUTPUT, problem)
        return result


def _was_cut(choice: JsonObject) -> bool:
    return choice.get("finish_reason") == "length"


def _problem(message: JsonObject, text: str, was_cut: bool, schema: Any) -> str | None:
    fix = " Raise max_tokens: batchgen retry JOB --param max_tokens=N"
    open_thought = text.lstrip().startswith("<think>") and "</think>" not in text
    if was_cut and (open_thought or (_reasoning(message) and not text.strip())):
        return f"The answer was cut while the model was still reasoning.{fix}"
    if schema is None or message.get("tool_calls"):
        return None
    violation = answer_schema.violation(text, schema)
    if violation and was_cut:
        return f"The answer was cut before its JSON was complete.{fix}"
    return violation and f"The answer {violation}."


def _reasoning(message: JsonObject) -> str | None:
    return text_of(message.get("reasoning") or message.get("reasoning_content"))
