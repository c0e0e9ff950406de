"""Defines what the journal keeps of a program's calls, so that a resume need not repeat them."""

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.records import Result

RUN_PREFIX = "run:"  # begins the key of a `SavedRun`. Any other key is that of an `Outcome`


class Outcome(msgspec.Struct):
    """Holds what became of one request. It has nothing of the prompt."""

    answer: JsonObject | None  # the fields of a `Reply`, or None after an error
    error_code: str | None
    error_message: str | None
    tokens: tuple[int, int, int]  # the prompt's, the answer's and the cached ones
    model: str | None = None
    prompt_truncated: bool = False

    @property
    def is_cut(self) -> bool:
        return self.answer is not None and self.answer["finish_reason"] == "length"

    @classmethod
    def of(cls, result: Result) -> "Outcome":
        prompt_tokens = result.prompt_tokens or 0
        completion_tokens = result.completion_tokens or 0
        cached_tokens = result.cached_tokens or 0
        return cls(
            answer=None if result.error_code else _reply_fields(result),
            error_code=result.error_code,
            error_message=result.error_message,
            tokens=(prompt_tokens, completion_tokens, cached_tokens),
            model=result.model,
            prompt_truncated=result.prompt_truncated,
        )


class SavedRun(msgspec.Struct):
    """Holds a finished call of `model.run`, and what the row needs of the requests made in it."""

    result: str = ""  # as JSON
    requests: int = 0  # how many were made
    answered: list[str] = []  # the keys of their outcomes
    last: tuple[str, str] | None = None  # the key and the body of the last that got an answer


def _reply_fields(result: Result) -> JsonObject:
    response = msgspec.json.decode(result.response or "")
    message = response["choices"][0].get("message") or {}
    return {
        "text": result.text or "",
        "texts": [text or "" for text in result.texts or ()],
        "tool_calls": message.get("tool_calls") or [],
        "reasoning": result.reasoning,
        "finish_reason": result.finish_reason,
    }
