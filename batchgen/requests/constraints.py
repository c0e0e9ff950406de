"""Holds an answer to its request's schema, pattern or choices, which a server may have ignored."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests import answer_schema, patterns

THOUGHT_START, THOUGHT_END = "<think>", "</think>"
_FENCED = re.compile(r"(`{3,4}|~{3,4})(?:(?i:json)\w{0,2}|[\w-]{1,20}(?=[ \t\r]*\n))?(.*)\1", re.S)
FIELDS = answer_schema.FIELDS | {"guided_choice", "guided_regex", "regex"}


class Found(NamedTuple):
    text: str
    reasoning: str | None = None  # that was taken out of the text
    violation: str | None = None


class Constraint(ABC):
    whole: ClassVar[str]  # ends the sentence "The answer was cut before"

    @abstractmethod
    def check(self, text: str) -> Found: ...

    def allows_start(self, text: str) -> bool:
        """Tells whether some answer that meets it begins so."""
        return False

    def mentions(self, text: str) -> bool:
        return False

    def find(self, text: str, reasoning: str | None, body: JsonObject) -> Found:
        """Returns the answer, less the thinking, the fence or the white space around it."""
        readings = [(None, text), *_unwrapped(text)]
        if text.startswith(THOUGHT_START) and not self.mentions(THOUGHT_END):
            readings.sort(key=lambda reading: reading[0] is None)  # a loose pattern takes it all
        for thought, inner in readings:
            if not (found := self.check(inner)).violation:
                return found._replace(reasoning=thought)
        return Found(text) if self._was_met(text, reasoning, body) else found

    def _was_met(self, text: str, reasoning: str | None, body: JsonObject) -> bool:
        """A server changes the model's words for `echo`, for `stop` and to set reasoning apart."""
        forms = [text.removeprefix(prompt) for prompt in _echoed(body) if text.startswith(prompt)]
        if reasoning and self.mentions(THOUGHT_END):
            forms += [start + reasoning + THOUGHT_END + text for start in ("", THOUGHT_START)]
        stops = filter(None, _texts(body.get("stop")))
        return any(not self.check(form).violation for form in forms) or any(
            self.allows_start(text + stop) for stop in stops
        )


class Schema(Constraint):
    whole = "its JSON was complete"

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    def check(self, text: str) -> Found:
        return Found(text, violation=answer_schema.violation(text, self._schema))


class Choices(Constraint):
    whole = "it was one of the choices"

    def __init__(self, choices: list[Any]) -> None:
        self._choices = list(map(jsontext.as_text, choices))

    def check(self, text: str) -> Found:
        if text in self._choices:
            return Found(text)
        for choice in self._choices:
            if choice.strip() == text:  # some tokenizers drop a leading space
                return Found(choice)
        return Found(text, violation="is not one of the choices, which the server may ignore")

    def allows_start(self, text: str) -> bool:
        return any(choice.startswith(text) for choice in self._choices)

    def mentions(self, text: str) -> bool:
        return any(text in choice for choice in self._choices)


class Pattern(Constraint):
    whole = "it matched the regex"

    def __init__(self, pattern: str) -> None:
        if problem := patterns.problem_with(pattern):
            raise InvalidRecord(f"The regex is not valid: {problem}.")
        self._pattern = pattern

    def check(self, text: str) -> Found:
        try:
            if patterns.matches(self._pattern, text):
                return Found(text)
        except TimeoutError:
            slow = f"took over {patterns.MAX_S:g} s to check; simplify the regex"
            return Found(text, violation=slow)
        return Found(text, violation="does not match the regex, which the server may ignore")

    def allows_start(self, text: str) -> bool:
        return patterns.may_start(self._pattern, text)

    def mentions(self, text: str) -> bool:
        return text in self._pattern.replace("\\", "")


def constraints_of(body: JsonObject) -> list[Constraint]:
    """Raises InvalidRecord for a pattern that no answer could be checked against."""
    if FIELDS.isdisjoint(body):
        return []
    wanted = body.get("structured_outputs")
    if not isinstance(wanted, dict):
        pattern = body.get("guided_regex") or body.get("regex")
        wanted = {"choice": body.get("guided_choice"), "regex": pattern}
    found: list[Constraint] = []
    if (schema := answer_schema.schema_of(body)) is not None:
        found.append(Schema(schema))
    if isinstance(choices := wanted.get("choice"), list) and choices:
        found.append(Choices(choices))
    if isinstance(pattern := wanted.get("regex") or _tgi_pattern(body), str):
        found.append(Pattern(pattern))
    return found


def _tgi_pattern(body: JsonObject) -> Any:
    wanted = body.get("response_format")
    return (
        wanted.get("value") if isinstance(wanted, dict) and wanted.get("type") == "regex" else None
    )


def _unwrapped(text: str) -> Iterator[tuple[str | None, str]]:
    """Yields ever less of a text, each time with the thinking that is left out."""
    readings: list[tuple[str | None, str]] = [(None, text.strip())]
    # A chat template may have opened the thought itself.
    thought, end, rest = text.partition(THOUGHT_END)
    if end:
        readings.append((thought.strip().removeprefix(THOUGHT_START).strip() or None, rest.strip()))
    for reasoning, inner in readings:
        if inner != text:
            yield reasoning, inner
        if fenced := _FENCED.fullmatch(inner):
            yield reasoning, fenced[2].strip()


def _echoed(body: JsonObject) -> list[str]:
    if not body.get("echo"):
        return []
    return _texts(body["messages"][-1].get("content") if "messages" in body else body.get("prompt"))


def _texts(value: Any) -> list[str]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]
