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
    """Stands where a prompt's `Template` would."""

    key = "request.messages"
    is_plain = False

    def __init__(self, items: list[JsonObject | str]) -> None:
        self._items = [(item, self._template_of(item)) for item in items]
        templates = [template for _, template in self._items]
        self.fields = {name for one in templates for name in one.fields}
        self.paths = {path for one in templates for path in one.paths}
        self.printed_paths = [path for one in templates for path in one.printed_paths]
        self._had_stored_turns = False
        self.printed_fields: list[str] = []  # turns cannot be put in another order
        self.sees_any_field = any(one.sees_any_field for one in templates)

    def render(self, fields: JsonObject) -> list[JsonObject]:
        turns: list[JsonObject] = []
        self._had_stored_turns = False
        for item, template in self._items:
            text = template.render(fields)
            if isinstance(item, str):
                stored = _stored_turns(item, jsontext.parse(text))
                self._had_stored_turns |= bool(stored)
                turns += stored
            else:
                content = None if item.get("content") is None else text
                turns.append(
                    {"role": item["role"], "content": content} | item | {"content": content}
                )
        return turns

    def printed_any_of(self, fields: JsonObject) -> bool:
        """Tells whether anything of the record is in the turns that `render` has just made."""
        written = (template for item, template in self._items if not isinstance(item, str))
        return self._had_stored_turns or any(one.printed_any_of(fields) for one in written)

    def _template_of(self, item: JsonObject | str) -> Template:
        if not isinstance(item, str):
            return Template(item.get("content") or "", self.key)
        try:
            Condition(item, self.key)
        except UsageError:
            raise UsageError(
                f"{self.key} has the item `{item[:60]}`. Plain text there is an expression for a "
                "list of turns, with no braces, such as: history\n"
                'Write a turn as {role: user, content: "..."}.'
            ) from None
        return Template(f"{{{{ ({item}) | tojson }}}}", self.key)


def _stored_turns(expression: str, value: Any) -> list[JsonObject]:
    try:
        return [] if value in ("", None) else list(KINDS["chat"].prompt_of_body(value))
    except InvalidRecord:
        raise InvalidRecord(
            f'`{expression[:100]}` must be a list of {{"role": ..., "content": ...}} objects.'
        ) from None
