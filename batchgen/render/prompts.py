"""Finds a record's prompt: from the job's templates, or else in the record as it is."""

import re
from collections.abc import Callable
from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, overlay
from batchgen.render import neighbours
from batchgen.render.blanks import is_blank_at, nothing_printed
from batchgen.render.cells import spelt_by, without_folders
from batchgen.render.messages import Messages
from batchgen.render.neighbours import BESIDE
from batchgen.render.parameters import as_object, parsed, without_nulls
from batchgen.render.providers import lines
from batchgen.render.sandbox import MissingField
from batchgen.render.template import Template
from batchgen.requests.base import Kind
from batchgen.requests.chat import is_chat, with_system
from batchgen.requests.generation import Generation
from batchgen.requests.kinds import KINDS
from batchgen.sources import media
from batchgen.sources.names import FieldNames, lookup
from batchgen.spec.job import Job

_NOT_PLAIN = BESIDE | {"body", "messages", "params"}
_REQUEST_FIELDS = ("body", "messages", "prompt")
# The fields that say something about a request by their name alone.
MEANINGFUL = BESIDE | {*_REQUEST_FIELDS, "params", "model", "url"}
_SECOND_TEXTS = {"score": "query", "likelihood": "continuation"}
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_CHAT_KEYS = frozenset({"messages", "contents", "conversations", "role"})

Found = tuple[Kind, Any, JsonObject]  # with the prompt, and the record's own parameters


class Prompts:
    def __init__(
        self, job: Job, note: Callable[[str, str], None], aside: Callable[[], set[str]]
    ) -> None:
        """`aside` gives the fields that are never taken for the prompt."""
        request, self._note, self._aside = job.request, note, aside
        self._kind, self._chunk, self._each = KINDS[request.task], job.input.chunk, job.input.each
        self.template: Template | Messages | None = None
        if request.prompt or request.messages:
            self.template = (
                Messages(request.messages) if request.messages else Template(request.prompt or "")
            )
        self.second: Template | None = None  # the query, or the continuation
        if key := _SECOND_TEXTS.get(request.task):
            source = getattr(request, key) or f"{{{{ {key} }}}}"
            self.second = Template(source, f"request.{key}")
        self._has_tools, self._has_program = "tools" in request.params, bool(request.program)
        self._beside = FieldNames(sorted(BESIDE))
        self._has_images = bool(request.image_field)
        is_audio = request.task == "transcription"
        self.audio_field = (request.audio_field or "audio") if is_audio else None

    @property
    def templates(self) -> list[Template | Messages]:
        return [one for one in (self.template, self.second) if one]

    @property
    def fields(self) -> list[str]:
        """Returns the names of the fields that it looks for."""
        if self._has_program:
            return []
        own = sorted(self.template.fields) if self.template else _REQUEST_FIELDS
        second = sorted(self.second.fields) if self.second else ()
        return [*own, *second, *filter(None, [self.audio_field])]

    def find(self, fields: JsonObject) -> Found:
        if not (self.second or self.audio_field):
            return self._first(fields)
        if not self.template and isinstance(fields.get("body"), dict):
            return self._in_record(without_folders(fields), {})
        if self.audio_field:
            if not (audio := lookup(fields, self.audio_field)):
                raise MissingField(self.audio_field)
            hint = self.template and self.template.render(fields)
            own = as_object(without_folders(fields).get("params"), "params")
            return self._kind, (media.address_of(audio), hint), own
        assert self.second
        second = self._render(self.second, fields)
        kind, prompt, own = self._first(fields)
        if kind is not self._kind:
            return kind, prompt, own
        return kind, (second, prompt) if kind.name == "score" else (prompt, second), own

    def _first(self, fields: JsonObject) -> Found:
        kind = self._kind
        own = (
            as_object(without_folders(fields).get("params"), "params") if "params" in fields else {}
        )
        if self.template:
            return kind, self._render(self.template, fields), own
        if self._chunk:
            if reach(fields, self._chunk.field) is None or "chunk" not in fields:
                raise MissingField(self._chunk.field)
            return kind, fields["chunk"], own
        if self._each:
            return self._in_field(fields, "item", own)
        fields = without_folders(fields)
        prompt = fields.get("prompt")
        is_alone = _NOT_PLAIN.isdisjoint(self._beside.respell(fields))
        if type(prompt) is str and is_alone and not is_chat(prompt):
            return kind, prompt, own  # most records are like this
        return self._in_record(fields, own)

    def about_cells(self, error: MissingField, fields: JsonObject) -> InvalidRecord:
        """A null cell, as `#N/A` is, fails as a blank one does if the prompt has nothing else."""
        paths = self.template.printed_paths if self.template else []
        is_printed_cell = error.name in fields and (error.name,) in paths
        if self.template and is_printed_cell and all(is_blank_at(fields, path) for path in paths):
            return nothing_printed(self.template.key, paths)
        return error

    def _render(self, template: Template | Messages, fields: JsonObject) -> Any:
        prompt = template.render(fields)
        if template.printed_any_of(fields) or not template.printed_paths or self._has_images:
            return prompt
        # White space has a likelihood too, if it is the record's own.
        is_a_field = any(prompt == reach(fields, ".".join(path)) for path in template.printed_paths)
        if is_a_field and self._kind.name == "likelihood":
            return prompt
        raise nothing_printed(template.key, template.printed_paths)

    def _in_record(self, fields: JsonObject, own: JsonObject) -> Found:
        kind, body, url = self._kind, fields.get("body"), fields.get("url")
        is_plain = fields.get("messages") or fields.get("prompt") is not None
        if not isinstance(body, dict) and not is_plain and (holder := lines.holder_in(fields)):
            body = lines.translate(holder, without_nulls(fields[holder]), kind.name)
            url, own = None, {} if holder == "params" else own
        if isinstance(body, dict):
            kind, body = _kind_of_batch_line(url, body, kind), without_nulls(body)
            if (prompt := kind.prompt_of_line(body)) is None:
                raise MissingField(f"body.{kind.prompt_key}")
            return kind, prompt, own | body
        if fields.get("messages"):
            return self._chat(fields, "messages", own)
        if fields.get("messages") is not None and fields.get("prompt") is None:
            return kind, "", own
        name = "prompt" if "prompt" in fields else self._only_field(fields)
        return self._in_field(fields, name, own)

    def _in_field(self, fields: JsonObject, name: str, own: JsonObject) -> Found:
        if (prompt := fields.get(name)) is None:
            raise MissingField(name)
        if is_chat(prompt):
            return self._chat(fields, name, own)
        if isinstance(prompt, dict) or _is_list_of_objects(prompt):
            if name != "item" and (isinstance(prompt, list) or _CHAT_KEYS & prompt.keys()):
                raise InvalidRecord(
                    f"`{name}` is neither text nor a list of turns with `role` and `content`. "
                    f'To send it as JSON text, set request.prompt: "{{{{ {name} }}}}".'
                )
            self._note(
                "json", f"The field `{name}` is sent as JSON text. Else, set request.prompt."
            )
        kind, prompt = self._kind, self._kind.prompt_of_field(prompt)
        if name == "prompt":
            return kind, *self._with_neighbours(fields, kind, prompt, own)
        return kind, prompt, own

    def _chat(self, fields: JsonObject, name: str, own: JsonObject) -> Found:
        if not self._kind.takes_chats:
            raise InvalidRecord(
                f"`{name}` is a chat, which does not suit {self._kind.name}. Set request.prompt."
            )
        chat = KINDS["chat"]
        kind = chat if isinstance(self._kind, Generation) else self._kind
        turns = chat.prompt_of_body(fields[name])
        return kind, *self._with_neighbours(fields, kind, turns, own, takes_turns=True)

    def _with_neighbours(
        self,
        fields: JsonObject,
        kind: Kind,
        prompt: Any,
        own: JsonObject,
        takes_turns: bool = False,
    ) -> tuple[Any, JsonObject]:
        """Takes the system prompt, tools and parameters from the fields beside the prompt."""
        fields, given = self._beside.respell(fields), {}
        for name in BESIDE.intersection(fields):
            if fields[name] in (None, "", []):
                continue
            if name == "system" and (takes_turns or kind.name == "chat"):
                prompt = with_system(prompt, fields[name])
            elif neighbours.suits(name, kind):
                given[name] = neighbours.parameter(name, fields[name])
            else:
                self._note(name, f"The field `{name}` does not suit {kind.name}, and is not sent.")
        if not (given.get("tools") or own.get("tools") or self._has_tools):
            # Servers refuse an empty list, and a choice among none.
            given = {name: value for name, value in given.items() if name not in _ABOUT_TOOLS}
        return prompt, overlay(without_nulls(given), own)

    def _only_field(self, fields: JsonObject) -> str:
        aside = self._aside()
        others = [name for name in fields if name not in aside]
        # A list of objects is a whole data set under one key, or a chat in another layout.
        if len(others) != 1 or _is_list_of_objects(fields[others[0]]):
            raise MissingField("prompt")
        return others[0]


def items_in(fields: JsonObject, name: str) -> list[Any]:
    """Returns the list that `input.each` names."""
    if (items := parsed(reach(fields, name), name, "[")) in (None, ""):
        raise MissingField(name)
    if not isinstance(items, list):
        raise NotAList(f"`{name}` is not a list, which input.each needs.")
    return items


def reach(fields: JsonObject, name: str) -> Any:
    """Does what `lookup` does, also into an object that a cell holds as text."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for key in name.split("."):
        value = spelt_by(value) if isinstance(value, str) else value
        value = value.get(key) if isinstance(value, dict) else None
    return value


class NotAList(InvalidRecord):
    """If no record has a list there, the job is mistaken."""


def images_in(fields: JsonObject, name: str) -> list[JsonObject]:
    images = reach(fields, name)
    if isinstance(images, str) and images.startswith("["):
        images = spelt_by(images)
    if not images:
        raise MissingField(name)
    return [media.image_part(image) for image in (images if isinstance(images, list) else [images])]


def _kind_of_batch_line(url: Any, body: JsonObject, default: Kind) -> Kind:
    if url is None:
        found = next((kind for kind in KINDS.values() if body.get(kind.prompt_key)), default)
        is_own = default.name in ("score", "classify", "likelihood") and "messages" not in body
        return default if is_own else found
    for kind in KINDS.values():
        if re.sub(r"^/v[12]/", "/", f"/{str(url).strip('/')}") == kind.endpoint:
            return kind
    supported = ", ".join(dict.fromkeys(f"/v1{kind.endpoint}" for kind in KINDS.values()))
    raise InvalidRecord(f"The url {str(url)[:100]} is not supported. Use one of {supported}.")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
