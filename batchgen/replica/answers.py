"""From an OpenAI response body to a result."""

import array
import base64
from typing import Any

import numpy as np

from batchgen import jsontext
from batchgen.engines.base import TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Request, Result, now_micros
from batchgen.requests import answer_schema

# TGI's own words for a natural end.
_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}


def read_answer(request: Request, response: JsonObject, attempts: int, truncated: bool) -> Result:
    """Raises TryAgain for a response that holds no answer."""
    try:
        usage = response.get("usage") or {}
        result = Result(
            "ok",
            now_micros(),
            attempts=attempts,
            prompt_tokens=_count(usage.get("prompt_tokens")),
            completion_tokens=_count(usage.get("completion_tokens")),
            cached_tokens=_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
            prompt_truncated=truncated,
            model=_text(response.get("model")) or request.body["model"],
        )
        if request.kind == "embedding":
            return _with_embedding(result, response)
        return _with_choices(result, request, response)
    except (LookupError, TypeError, AttributeError, ValueError):
        raise TryAgain(f"The reply holds no answer: {str(response)[:300]}") from None


def _with_embedding(result: Result, response: JsonObject) -> Result:
    first, *others = response["data"]
    vector = first["embedding"]
    if not isinstance(vector, np.ndarray):
        values = array.array("f", base64.b64decode(vector) if isinstance(vector, str) else vector)
        vector = np.frombuffer(values, np.float32)
    if not vector.size:
        raise ValueError
    if others:
        return result._replace(response=jsontext.dumps(response))
    rest = {key: value for key, value in first.items() if key != "embedding"}
    without = jsontext.dumps(response | {"data": [rest]})
    return result._replace(embedding=vector, response=without)


def _with_choices(result: Result, request: Request, response: JsonObject) -> Result:
    choices = response["choices"]
    if request.kind == "chat":
        messages = [choice["message"] for choice in choices]
        texts = [_text(message.get("content")) for message in messages]
    else:
        messages, texts = choices, [_text(choice["text"]) for choice in choices]
    reasons = [_text(choice.get("finish_reason")) for choice in choices]
    if reasons[0] in ("abort", "error") or not (texts[0] or reasons[0] or len(messages[0]) > 2):
        raise ValueError
    reason = "length" if "length" in reasons else reasons[0]
    result = result._replace(
        text=texts[0],
        texts=texts if len(texts) > 1 else None,
        reasoning=_reasoning(messages[0]),
        finish_reason=reason and _FINISH_REASONS.get(reason, reason),
        response=jsontext.dumps(response),
    )
    schema = answer_schema.schema_of(request.body)
    if schema is not None or reason == "length":
        for message, text, why in zip(messages, texts, reasons, strict=True):
            if problem := _problem(message, text or "", why == "length", schema):
                return result.with_error(ErrorCode.BAD_OUTPUT, problem)
    return result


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
    return _text(message.get("reasoning") or message.get("reasoning_content"))


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return "".join(part.get("text", "") for part in value)


def _count(value: Any) -> int | None:
    return value if type(value) is int else None
