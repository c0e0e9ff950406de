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
from batchgen.requests import answer_schema, grammars, tool_calls
from batchgen.requests.base import PROBE_TEXT, Kind, count_of, in_order, without_middle
from batchgen.requests.constraints import FIELDS as CONSTRAINT_FIELDS
from batchgen.requests.constraints import constraints_of
from batchgen.requests.endings import Ending, stored_reason
from batchgen.requests.reply_choice import ReplyChoice, is_plain

# A token's text is in a row twice: in its column, and in the response.
_TOKEN_BYTES = 8
_LOGPROB_BYTES = 80
_USUAL_MAX_TOKENS = 2048
# A request with none of these takes any text for an answer.
_FORM_FIELDS = CONSTRAINT_FIELDS | grammars.FIELDS | tool_calls.FIELDS


class Generation(Kind):
    takes_chats = True

    @abstractmethod
    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, Any]:
        """Returns the object that holds a choice's content, and that content."""

    def choice_count(self, body: JsonObject) -> int:
        return int(body.get("n") or 1)

    def probe_prompt(self, wants_json: bool) -> Any:
        return PROBE_TEXT

    def probes(self, params: JsonObject) -> list[JsonObject]:
        """A reasoning model may refuse a tiny limit, so the last probe has the job's own."""
        wants_json = answer_schema.schema_of(params) == {}
        prompt = {self.prompt_key: self.probe_prompt(wants_json)}
        job_limit = {key: params[key] for key in LENGTH_KEYS if key in params}
        return [
            prompt | {"max_tokens": 1},
            prompt | {"max_completion_tokens": 16},
            prompt | job_limit,
        ]

    def is_deterministic(self, params: JsonObject) -> bool:
        return params.get("temperature") == 0

    def answer_tokens(self, params: JsonObject) -> int | None:
        return max_tokens(params)

    def answer_count(self, body: JsonObject) -> int:
        return max(count_of(body.get("n"), 1), count_of(body.get("best_of"), 1))

    def answer_bytes(self, params: JsonObject) -> int:
        tokens = count_of(max_tokens(params), _USUAL_MAX_TOKENS) * count_of(params.get("n"), 1)
        logprobs = count_of(params.get("logprobs"), 0) + count_of(params.get("top_logprobs"), 0)
        return tokens * (_TOKEN_BYTES + _LOGPROB_BYTES * logprobs)

    def cut(self, text: str, length: int) -> str:
        return without_middle(text, length)

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        count = self.choice_count(body)
        choices = response["choices"]
        # Nearly every reply is one choice of plain text, so that is read with the fewest calls.
        if count == 1 and choices and len(choices) == 1:
            message, content = self.read_choice(choices[0])
            reason = choices[0].get("finish_reason")
            if is_plain(message, content, reason) and _FORM_FIELDS.isdisjoint(body):
                result.text = content
                result.finish_reason = reason
                result.response = jsontext.encode(response).decode()
                if reason == "length" and _lacked_room(body, result, 1):
                    result.error_message = CUT_BY_CONTEXT
                return result
        return self._read_choices(result, body, in_order(response, "choices", count))

    def _read_choices(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        constraints = constraints_of(body)
        choices = []
        for given in response["choices"]:
            message, content = self.read_choice(given)
            choices.append(ReplyChoice.read(message, content, given.get("finish_reason")))
        for choice in choices:
            if not choice.ending.is_cut:
                tool_calls.write_arguments_as_json(choice.message)
        has_hidden_reasoning = _has_hidden_reasoning(response)
        problems = [choice.judge(body, constraints, has_hidden_reasoning) for choice in choices]

        first = choices[0]
        result.text = first.text
        result.reasoning = first.reasoning
        if len(choices) > 1:
            result.texts = [choice.text for choice in choices]
        result.response = jsontext.dumps(response)

        # If any choice was cut, the row counts as cut.
        cut_choices = [choice for choice in choices if choice.ending.is_cut]
        deciding = cut_choices[0] if cut_choices else first
        result.finish_reason = stored_reason(deciding.reason, deciding.ending)
        is_cut_by_server = deciding.ending is Ending.CUT_BY_SERVER
        if cut_choices and (is_cut_by_server or _lacked_room(body, result, len(choices))):
            result.error_message = CUT_BY_CONTEXT

        for choice, problem in zip(choices, problems, strict=True):
            if not problem:
                continue
            if choice.ending.is_cut and not choice.is_ruled_out:
                problem += " " + (result.error_message or CUT_BY_LIMIT)
            return result.with_error(ErrorCode.BAD_OUTPUT, problem)
        return result


def _lacked_room(body: JsonObject, result: Result, choice_count: int) -> bool:
    """Tells whether a cut answer is known to have ended before it reached `max_tokens`."""
    limit = max_tokens(body)
    if limit is None:
        return True
    written = result.completion_tokens
    if written is None or limit <= 0:
        return False
    # Only the sum over the choices is known: one may be at the limit, and the rest have one token.
    return written < limit + (choice_count - 1)


def _has_hidden_reasoning(response: JsonObject) -> bool:
    """A hosted model's reasoning shows only in its usage."""
    usage = response.get("usage") or {}
    details = usage.get("completion_tokens_details") or {}
    return bool(details.get("reasoning_tokens"))
