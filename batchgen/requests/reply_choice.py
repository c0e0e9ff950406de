"""Reads what the model wrote in one choice, and judges whether that is a whole answer."""

from dataclasses import dataclass
from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.requests import grammars, tool_calls
from batchgen.requests.base import UnusableAnswer, text_of
from batchgen.requests.constraints import THOUGHT_END, THOUGHT_START, Constraint
from batchgen.requests.endings import Ending, known_ending

_TEXT_PARTS = ("text", "output_text")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text")
_BESIDE_TEXT = ("reasoning", "reasoning_content", "refusal", "tool_calls", "function_call")


def is_plain(message: JsonObject, content: Any, reason: Any) -> bool:
    """Tells whether a choice is only text, so that it needs no `ReplyChoice` to judge it."""
    return (
        reason in ("stop", "length")
        and type(content) is str
        and content.lstrip()[:1] not in ("", "<")  # it is not blank, and opens no <think>
        and not any(map(message.get, _BESIDE_TEXT))
    )


@dataclass(slots=True)
class ReplyChoice:
    message: JsonObject
    reason: str
    ending: Ending
    text: str | None
    reasoning: str | None
    refusal: str | None
    is_ruled_out: bool = False  # it was cut, but more tokens would not have made it valid

    @classmethod
    def read(cls, message: JsonObject, content: Any, reason: Any) -> "ReplyChoice":
        """Raises NoAnswer if the finish reason is not a known one."""
        reasoning = text_of(message.get("reasoning") or message.get("reasoning_content"))
        refusal = message.get("refusal")
        if content is not None and not isinstance(content, str):
            reasoning = reasoning or _joined(content, _THOUGHT_PARTS)
            refusal = refusal or _joined(content, ("refusal",))
            content = _joined(content, _TEXT_PARTS)
        return cls(message, reason, known_ending(reason), content, reasoning, refusal)

    def judge(
        self, body: JsonObject, constraints: list[Constraint], has_hidden_reasoning: bool
    ) -> str | None:
        """Returns why the choice is `bad_output`, or None if it is a good answer.

        Under a constraint, it takes any thinking or code fence off `text`. Raises UnusableAnswer if
        the choice holds no answer at all.
        """
        if self.refusal:
            return f"The model refused: {self.refusal}"
        if self.ending is Ending.FILTERED:
            return f"The server withheld the answer ({self.reason})."
        message = self.message
        is_cut = self.ending.is_cut
        if calls := tool_calls.calls_in(message):
            return tool_calls.problem_with(calls, body, is_cut=is_cut)
        if self.ending is Ending.CALL:
            raise UnusableAnswer(f"The reply ends with {self.reason}, and holds no call.")
        if self._only_reasoned(body, has_hidden_reasoning):
            if is_cut:
                return "The answer was cut while the model was still reasoning."
            return "The model reasoned, and then gave no answer."
        if self.text is None:
            if message.get("audio") or message.get("images"):
                return None
            if is_cut:
                return "The answer was cut before it began."
            raise UnusableAnswer("The reply holds no answer: its content is null.")
        if tool_calls.is_call_required(body):
            return "The answer calls no tool, though tool_choice requires a call."
        if is_cut and grammars.has_grammar(body):
            return "The answer was cut before its grammar was complete."
        for constraint in constraints:
            checked = constraint.find(self.text, self.reasoning, body)
            if checked.violation:
                self.is_ruled_out = is_cut and constraint.rules_out(self.text, body)
                if is_cut and not self.is_ruled_out:
                    return f"The answer was cut before {constraint.when_complete}."
                return f"The answer {checked.violation}."
            self.text = checked.text
            self.reasoning = self.reasoning or checked.reasoning
        return None

    def _only_reasoned(self, body: JsonObject, has_hidden_reasoning: bool) -> bool:
        text = (self.text or "").lstrip()
        if not text.startswith(THOUGHT_START):
            return not text and bool(has_hidden_reasoning or self.reasoning)
        _, end, answer = text.partition(THOUGHT_END)
        if answer.strip():
            return False
        # A request may set `stop` on purpose, to get only the thinking.
        ended_at_stop = body.get("stop") and not end and not self.ending.is_cut
        return not ended_at_stop


def _joined(parts: list[JsonObject], types: tuple[str, ...]) -> str | None:
    """Joins the parts of these types. A part's words are under `text`, or its type's name."""
    texts = []
    for part in parts:
        part_type = "thinking" if part.get("thought") else part.get("type", "text")
        if part_type in types:
            texts.append(text_of(part.get("text") or part.get(part_type)) or "")
    return "".join(texts) if texts else None
