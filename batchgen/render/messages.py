"""Renders `request.messages`: turns whose contents are templates, and stored lists of turns."""

from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.condition import Condition
from batchgen.render.template import Template
from batchgen.requests.kinds import KINDS


class Messages:
    """Has the attributes and methods of a `Template`, but renders a list of turns."""

    key = "request.messages"
    is_plain = False

    def __init__(self, items: list[JsonObject | str]) -> None:
        self._items = [(item, self._template_of(item)) for item in items]
        self._had_stored_turns = False
        self.fields: set[str] = set()
        self.paths: set[tuple[str, ...]] = set()
        self.printed_paths: list[tuple[str, ...]] = []
        self.printed_fields: list[str] = []  # none, so that `plan` never advises reordering turns
        self.sees_any_field = False
        for _, template in self._items:
            self.fields |= template.fields
            self.paths |= template.paths
            self.printed_paths += template.printed_paths
            self.sees_any_field |= template.sees_any_field

    def render(self, fields: JsonObject) -> list[JsonObject]:
        turns: list[JsonObject] = []
        self._had_stored_turns = False
        for item, template in self._items:
            text = template.render(fields)
            if isinstance(item, str):
                stored = _stored_turns(item, jsontext.parse(text))
                if stored:
                    self._had_stored_turns = True
                turns += stored
            else:
                # `role` and `content` come first, in whatever order the job has them.
                turn = {"role": item["role"], "content": None} | item
                if turn["content"] is not None:
                    turn["content"] = text
                turns.append(turn)
        return turns

    def printed_any_of(self, fields: JsonObject) -> bool:
        """Tells whether anything of the record is in the turns that `render` has just made."""
        if self._had_stored_turns:
            return True
        for item, template in self._items:
            if not isinstance(item, str) and template.printed_any_of(fields):
                return True
        return False

    def _template_of(self, item: JsonObject | str) -> Template:
        if not isinstance(item, str):
            return Template(item.get("content") or "", self.key)
        try:
            Condition(item, self.key)  # only checks that it is an expression
        except UsageError:
            raise UsageError(
                f"{self.key} has the item `{item[:60]}`. Plain text there is an expression for a "
                "list of turns, with no braces, such as: history\n"
                'Write a turn as {role: user, content: "..."}.'
            ) from None
        return Template("{{ (" + item + ") | tojson }}", self.key)


def _stored_turns(expression: str, value: Any) -> list[JsonObject]:
    if value in ("", None):
        return []
    try:
        return list(KINDS["chat"].prompt_of_body(value))
    except InvalidRecord:
        raise InvalidRecord(
            f'`{expression[:100]}` must be a list of {{"role": ..., "content": ...}} objects.'
        ) from None
