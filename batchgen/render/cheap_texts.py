"""Finds the text of a record that a cascade's embedding model reads."""

from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.blanks import find_visible
from batchgen.render.field_values import value_at
from batchgen.render.prompts import Prompts
from batchgen.spec.job import Job


class CheapTexts:
    def __init__(self, job: Job, prompts: Prompts) -> None:
        assert job.cascade
        self._kind = job.request.kind
        self._constraint = {"choice": job.request.choices}
        self._is_chat_model = job.cascade.task == "chat"
        self._template = prompts.cheap_template
        if self._template and not self._template.fields:
            raise UsageError('cascade.text prints no field. Write one as in "{{ body }}".')
        self._printed_fields: list[str] = []
        if prompts.template:
            names = (".".join(path) for path in prompts.template.printed_paths)
            self._printed_fields = list(dict.fromkeys(names))

    def of(self, fields: JsonObject, kind: str, body: JsonObject) -> str | None:
        """Returns None if only the main model may answer the record."""
        asks_for_one_label = (
            kind == self._kind
            and body.get("structured_outputs") == self._constraint
            and body.get("n", 1) == 1
        )
        if not asks_for_one_label:  # the record has parameters of its own
            return None
        if self._is_chat_model:
            return ""  # it is sent the main model's request
        if self._template:
            try:
                text = self._template.render(fields)
            except InvalidRecord:
                return None
        else:
            text = self._printed_values(fields) or _text_of_request(body)
        if not find_visible(text):
            return None
        return text.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate

    def _printed_values(self, fields: JsonObject) -> str:
        values = (value_at(fields, name) for name in self._printed_fields)
        return "\n".join(jsontext.as_text(value) for value in values if value is not None)


def _text_of_request(body: JsonObject) -> str:
    """Returns a completion's prompt, or what the user says in a chat."""
    if "messages" not in body:
        return _text_in(body.get("prompt"))
    turns = [turn for turn in body["messages"] if turn["role"] == "user"]
    return "\n".join(_text_in(turn["content"]) for turn in turns)


def _text_in(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
