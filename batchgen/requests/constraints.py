"""Checks an answer against its request's schema, regex or choices, which a server may ignore."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests import answer_schema, patterns

THOUGHT_START = "<think>"
THOUGHT_END = "</think>"
_FENCED = re.compile(
    r"(?P<fence>`{3,4}|~{3,4})"
    r"(?:(?i:json)\w{0,2}|[\w-]{1,20}(?=[ \t\r]*\n))?"  # the name of a language
    r"(?P<code>.*)(?P=fence)",
    re.DOTALL,
)
_WRAPPER_STARTS = ("`", "~", "<")  # of a code fence, or of thinking
# A request that has none of these has no constraint.
FIELDS = answer_schema.FIELDS | {"guided_choice", "guided_regex", "regex"}


class Checked(NamedTuple):
    text: str
    reasoning: str | None = None  # that was taken out of the text
    violation: str | None = None  # follows the words "The answer"


class Constraint(ABC):
    when_complete: ClassVar[str]  # ends the sentence "The answer was cut before"

    @abstractmethod
    def check(self, text: str) -> Checked: ...

    def allows_start(self, text: str) -> bool:
        """Tells whether a valid answer can begin with the text."""
        return False

    def rules_out(self, cut_text: str, body: JsonObject) -> bool:
        """Tells whether an answer that was cut could not have become valid with more tokens."""
        text = cut_text.lstrip()
        may_be_wrapped = text.startswith(_WRAPPER_STARTS) or THOUGHT_END in text
        if may_be_wrapped or _echoed(body):
            return False
        return not (self.allows_start(cut_text) or self.allows_start(text))

    def mentions(self, text: str) -> bool:
        """Tells whether the constraint itself spells out the text."""
        return False

    def find(self, text: str, reasoning: str | None, body: JsonObject) -> Checked:
        """Returns the answer, less the thinking, the fence or the white space around it."""
        candidates = [(None, text), *_unwrapped(text)]
        if text.startswith(THOUGHT_START) and not self.mentions(THOUGHT_END):
            # First try those that leave the thinking out, or a loose regex would match it too.
            candidates.sort(key=lambda candidate: candidate[0] is None)
        for thought, answer in candidates:
            checked = self.check(answer)
            if not checked.violation:
                return checked._replace(reasoning=thought)
        if self._was_met_as_written(text, reasoning, body):
            return Checked(text)
        return checked

    def _was_met_as_written(self, text: str, reasoning: str | None, body: JsonObject) -> bool:
        """A server changes the model's words for `echo`, for `stop` and to set reasoning apart."""
        originals = []
        for prompt in _echoed(body):
            if text.startswith(prompt):
                originals.append(text.removeprefix(prompt))
        if reasoning and self.mentions(THOUGHT_END):
            with_reasoning = reasoning + THOUGHT_END + text
            originals += [with_reasoning, THOUGHT_START + with_reasoning]
        for original in originals:
            if not self.check(original).violation:
                return True
        return any(self.allows_start(text + stop) for stop in _texts(body.get("stop")) if stop)


class Schema(Constraint):
    when_complete = "its JSON was complete"

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    def check(self, text: str) -> Checked:
        return Checked(text, violation=answer_schema.violation(text, self._schema))

    def rules_out(self, cut_text: str, body: JsonObject) -> bool:
        """The start of a JSON text cannot be checked against a schema."""
        return False


class Choices(Constraint):
    when_complete = "it was one of the choices"

    def __init__(self, choices: list[Any]) -> None:
        self._choices = list(map(jsontext.as_text, choices))

    def check(self, text: str) -> Checked:
        if text in self._choices:
            return Checked(text)
        for choice in self._choices:
            if choice.strip() == text:  # some tokenizers drop a leading space
                return Checked(choice)
        return Checked(text, violation="is not one of the choices, which the server may ignore")

    def allows_start(self, text: str) -> bool:
        return any(choice.startswith(text) for choice in self._choices)

    def mentions(self, text: str) -> bool:
        return any(text in choice for choice in self._choices)


class Pattern(Constraint):
    when_complete = "it matched the regex"

    def __init__(self, pattern: str) -> None:
        if problem := patterns.problem_with(pattern):
            raise InvalidRecord(f"The regex is not valid: {problem}.")
        self._pattern = pattern

    def check(self, text: str) -> Checked:
        try:
            if patterns.matches(self._pattern, text):
                return Checked(text)
        except TimeoutError:
            slow = f"took over {patterns.MAX_S:g} s to check; simplify the regex"
            return Checked(text, violation=slow)
        return Checked(text, violation="does not match the regex, which the server may ignore")

    def allows_start(self, text: str) -> bool:
        return patterns.may_start(self._pattern, text)

    def mentions(self, text: str) -> bool:
        return text in self._pattern.replace("\\", "")


def constraints_of(body: JsonObject) -> list[Constraint]:
    """Raises InvalidRecord for a pattern that no answer could be checked against."""
    if FIELDS.isdisjoint(body):
        return []
    structured = body.get("structured_outputs")
    if isinstance(structured, dict):
        choices = structured.get("choice")
        pattern = structured.get("regex")
    else:
        choices = body.get("guided_choice")
        pattern = body.get("guided_regex") or body.get("regex")
    pattern = pattern or _tgi_pattern(body)
    schema = answer_schema.schema_of(body)

    constraints: list[Constraint] = []
    if schema is not None:
        constraints.append(Schema(schema))
    if isinstance(choices, list) and choices:
        constraints.append(Choices(choices))
    if isinstance(pattern, str):
        constraints.append(Pattern(pattern))
    return constraints


def _tgi_pattern(body: JsonObject) -> Any:
    answer_format = body.get("response_format")
    if isinstance(answer_format, dict) and answer_format.get("type") == "regex":
        return answer_format.get("value")
    return None


def _unwrapped(text: str) -> Iterator[tuple[str | None, str]]:
    """Yields the text with ever more taken off. Each comes after the thinking that it lost."""
    candidates: list[tuple[str | None, str]] = [(None, text.strip())]
    # Only the end is looked for, since a chat template may have opened the thought itself.
    before, end, after = text.partition(THOUGHT_END)
    if end:
        thinking = before.strip().removeprefix(THOUGHT_START).strip()
        candidates.append((thinking or None, after.strip()))
    for thought, answer in candidates:
        if answer != text:
            yield thought, answer
        if fenced := _FENCED.fullmatch(answer):
            yield thought, fenced["code"].strip()


def _echoed(body: JsonObject) -> list[str]:
    """Returns the prompts that a server may have put before the answer."""
    if not body.get("echo"):
        return []
    if "messages" in body:
        return _texts(body["messages"][-1].get("content"))
    return _texts(body.get("prompt"))


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str)]
