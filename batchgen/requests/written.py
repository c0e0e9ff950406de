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
    """Tells the usual answer, in which `Written` would find nothing but its text."""
    return (
        reason in ("stop", "length")
        and type(content) is str
        and content.lstrip()[:1] not in ("", THOUGHT_START[0])
        and not any(map(message.get, _BESIDE_TEXT))
    )


@dataclass(slots=True)
class Written:
    message: JsonObject
    reason: str
    ending: Ending
    text: str | None
    reasoning: str | None
    refusal: str | None

    @classmethod
    def read(cls, message: JsonObject, content: Any, reason: Any) -> "Written":
        """Raises NoAnswer if the reason is not a known one."""
        reasoning = text_of(message.get("reasoning") or message.get("reasoning_content"))
        refusal = message.get("refusal")
        if content is not None and not isinstance(content, str):
            reasoning = reasoning or _joined(content, _THOUGHT_PARTS)
            refusal = refusal or _joined(content, ("refusal",))
            content = _joined(content, _TEXT_PARTS)
        return cls(message, reason, known_ending(reason), content, reasoning, refusal)

    def judge(self, body: JsonObject, constraints: list[Constraint], reasoned: bool) -> str | None:
        """Returns why it is `bad_output`, if it is. Leaves only the answer in a constrained text.

        `reasoned` says that the model reasoned out of sight.
        """
        if self.refusal:
            return f"The model refused: {self.refusal}"
        if self.ending is Ending.FILTERED:
            return f"The server withheld the answer ({self.reason})."
        message, is_cut = self.message, self.ending.is_cut
        if calls := tool_calls.calls_in(message):
            return tool_calls.problem_with(calls, body, is_cut=is_cut)
        if self.ending is Ending.CALL:
            raise UnusableAnswer(f"The reply ends with {self.reason}, and holds no call.")
        if self._only_reasoned(body, reasoned):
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
            found = constraint.find(self.text, self.reasoning, body)
            if found.violation:
                if is_cut:
                    return f"The answer was cut before {constraint.whole}."
                return f"The answer {found.violation}."
            self.text, self.reasoning = found.text, self.reasoning or found.reasoning
        return None

    def _only_reasoned(self, body: JsonObject, reasoned: bool) -> bool:
        text = (self.text or "").lstrip()
        if not text.startswith(THOUGHT_START):
            return not text and bool(reasoned or self.reasoning)
        _, end, answer = text.partition(THOUGHT_END)
        # A stop string may be there to end it with its thinking.
        return not answer.strip() and bool(end or self.ending.is_cut or not body.get("stop"))


def _joined(parts: list[JsonObject], types: tuple[str, ...]) -> str | None:
    """A part holds its words under `text`, or under the name of its type."""
    texts = [
        text_of(part.get("text") or part.get(kind)) or ""
        for part in parts
        if (kind := "thinking" if part.get("thought") else part.get("type", "text")) in types
    ]
    return "".join(texts) if texts else None
