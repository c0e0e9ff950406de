"""Finds a record's prompt: from the job's templates, or else in the record as it is."""

import re
from collections.abc import Callable
from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, overlay
from batchgen.render import parameter_fields
from batchgen.render.blanks import is_blank_at, nothing_printed
from batchgen.render.cells import without_folders
from batchgen.render.field_values import value_at
from batchgen.render.messages import Messages
from batchgen.render.parameter_fields import PARAMETER_FIELDS, TOOL_PARAMETERS
from batchgen.render.parameters import as_object, without_nulls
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

_PROMPT_FIELDS = ("body", "messages", "prompt")
# These fields shape a request by their name alone.
REQUEST_FIELDS = PARAMETER_FIELDS | {*_PROMPT_FIELDS, "params", "model", "url"}
# A record with one of these has more to send than its `prompt`.
_MORE_THAN_A_PROMPT = PARAMETER_FIELDS | {"body", "messages", "params"}
# The prompt of these tasks is a pair of texts. This key of `request` gives the other text.
_PAIRED_KEYS = {"score": "query", "likelihood": "continuation"}
# An object with one of these is a chat, in a layout that cannot be sent.
_CHAT_KEYS = frozenset({"messages", "contents", "conversations", "role"})

# The request's kind, its prompt, and the record's own parameters. One is made for each record,
# and a plain tuple is the cheapest.
RequestParts = tuple[Kind, Any, JsonObject]


class Prompts:
    def __init__(
        self,
        job: Job,
        note: Callable[[str, str], None],
        non_prompt_fields: Callable[[], set[str]],
    ) -> None:
        request = job.request
        self._note = note
        self._non_prompt_fields = non_prompt_fields
        self._kind = KINDS[request.task]
        self._chunk = job.input.chunk
        self._each = job.input.each
        self._has_tools = "tools" in request.params
        self._has_program = bool(request.program)
        self._has_images = bool(request.image_field)
        self._parameter_names = FieldNames(sorted(PARAMETER_FIELDS))

        self.template: Template | Messages | None = None
        if request.messages:
            self.template = Messages(request.messages)
        elif request.prompt:
            self.template = Template(request.prompt)

        self.paired_template: Template | None = None  # for the query, or the continuation
        if key := _PAIRED_KEYS.get(request.task):
            source = getattr(request, key) or "{{ " + key + " }}"
            self.paired_template = Template(source, f"request.{key}")

        self.cheap_template: Template | None = None  # for a cascade's embedding model
        if job.cascade and job.cascade.text:
            self.cheap_template = Template(job.cascade.text, "cascade.text")

        self.audio_field: str | None = None
        if request.task == "transcription":
            self.audio_field = request.audio_field or "audio"

    @property
    def templates(self) -> list[Template | Messages]:
        templates = (self.template, self.paired_template, self.cheap_template)
        return [template for template in templates if template]

    @property
    def fields(self) -> list[str]:
        """Returns the names of the fields that `find` looks for."""
        if self._has_program:
            return []
        names = sorted(self.template.fields) if self.template else list(_PROMPT_FIELDS)
        for other in (self.paired_template, self.cheap_template):
            if other:
                names += sorted(other.fields)
        if self.audio_field:
            names.append(self.audio_field)
        return names

    def find(self, fields: JsonObject) -> RequestParts:
        """Raises InvalidRecord if the record has no usable prompt."""
        if not (self.paired_template or self.audio_field):
            return self._single_prompt(fields)
        if not self.template and isinstance(fields.get("body"), dict):  # a batch line has it all
            return self._from_record(without_folders(fields), {})

        if self.audio_field:
            audio = lookup(fields, self.audio_field)
            if not audio:
                raise MissingField(self.audio_field)
            hint = self.template.render(fields) if self.template else None
            params = as_object(without_folders(fields).get("params"), "params")
            return self._kind, (media.address_of(audio), hint), params

        assert self.paired_template
        paired_text = self._render(self.paired_template, fields)
        kind, prompt, params = self._single_prompt(fields)
        if kind is not self._kind:
            return kind, prompt, params
        if kind.name == "score":
            return kind, (paired_text, prompt), params
        return kind, (prompt, paired_text), params

    def error_for_cells(self, error: MissingField, fields: JsonObject) -> InvalidRecord:
        """Reports a null cell, such as `#N/A`, as a blank one if the prompt prints nothing else."""
        if not self.template:
            return error
        paths = self.template.printed_paths
        is_printed_cell = error.name in fields and (error.name,) in paths
        if is_printed_cell and all(is_blank_at(fields, path) for path in paths):
            return nothing_printed(self.template.key, paths)
        return error

    def _single_prompt(self, fields: JsonObject) -> RequestParts:
        kind = self._kind
        if "params" in fields:
            params = as_object(without_folders(fields).get("params"), "params")
        else:
            params = {}
        if self.template:
            return kind, self._render(self.template, fields), params
        if self._chunk:
            if value_at(fields, self._chunk.field) is None or "chunk" not in fields:
                raise MissingField(self._chunk.field)
            return kind, fields["chunk"], params
        if self._each:
            return self._from_field(fields, "item", params)

        fields = without_folders(fields)
        prompt = fields.get("prompt")
        has_only_prompt = _MORE_THAN_A_PROMPT.isdisjoint(self._parameter_names.respell(fields))
        if type(prompt) is str and has_only_prompt and not is_chat(prompt):
            return kind, prompt, params  # most records are like this
        return self._from_record(fields, params)

    def _render(self, template: Template | Messages, fields: JsonObject) -> Any:
        """Refuses a record of which the template prints nothing."""
        prompt = template.render(fields)
        if template.printed_any_of(fields) or not template.printed_paths or self._has_images:
            return prompt
        # White space has a likelihood too, if it is the record's own.
        values = (value_at(fields, ".".join(path)) for path in template.printed_paths)
        if self._kind.name == "likelihood" and prompt in values:
            return prompt
        raise nothing_printed(template.key, template.printed_paths)

    def _from_record(self, fields: JsonObject, params: JsonObject) -> RequestParts:
        """Takes the first of: `body`, `messages`, `prompt`, a provider's line, the only field."""
        body = fields.get("body")
        url = fields.get("url")
        has_prompt = fields.get("messages") or fields.get("prompt") is not None
        if not isinstance(body, dict) and not has_prompt:
            request_field = lines.request_field_in(fields)
            if request_field:
                request = without_nulls(fields[request_field])
                body = lines.translate(request_field, request, self._kind.name)
                url = None
                if request_field == "params":  # in Anthropic's lines, that is the whole request
                    params = {}

        if isinstance(body, dict):
            kind = _kind_of_batch_line(url, body, self._kind)
            body = without_nulls(body)
            prompt = kind.prompt_of_line(body)
            if prompt is None:
                raise MissingField(f"body.{kind.prompt_key}")
            return kind, prompt, params | body
        if fields.get("messages"):
            return self._from_chat(fields, "messages", params)
        if fields.get("messages") is not None and fields.get("prompt") is None:
            return self._kind, "", params  # an empty chat is refused as an empty prompt
        name = "prompt" if "prompt" in fields else self._only_field(fields)
        return self._from_field(fields, name, params)

    def _from_field(self, fields: JsonObject, name: str, params: JsonObject) -> RequestParts:
        value = fields.get(name)
        if value is None:
            raise MissingField(name)
        if is_chat(value):
            return self._from_chat(fields, name, params)
        if isinstance(value, dict) or _is_list_of_objects(value):
            looks_like_chat = isinstance(value, list) or not _CHAT_KEYS.isdisjoint(value)
            if looks_like_chat and name != "item":
                raise InvalidRecord(
                    f"`{name}` is neither text nor a list of turns with `role` and `content`. "
                    f'To send it as JSON text, set request.prompt: "{{{{ {name} }}}}".'
                )
            self._note(
                "json", f"The field `{name}` is sent as JSON text. Else, set request.prompt."
            )
        prompt = self._kind.prompt_of_field(value)
        if name == "prompt":
            return self._with_parameter_fields(fields, self._kind, prompt, params)
        return self._kind, prompt, params

    def _from_chat(self, fields: JsonObject, name: str, params: JsonObject) -> RequestParts:
        if not self._kind.takes_chats:
            raise InvalidRecord(
                f"`{name}` is a chat, which does not suit {self._kind.name}. Set request.prompt."
            )
        chat = KINDS["chat"]
        kind = chat if isinstance(self._kind, Generation) else self._kind
        turns = chat.prompt_of_body(fields[name])
        return self._with_parameter_fields(fields, kind, turns, params, has_turns=True)

    def _with_parameter_fields(
        self,
        fields: JsonObject,
        kind: Kind,
        prompt: Any,
        params: JsonObject,
        has_turns: bool = False,
    ) -> RequestParts:
        """Adds the system prompt, tools and parameters from the fields beside the prompt."""
        fields = self._parameter_names.respell(fields)
        added: JsonObject = {}
        for name in PARAMETER_FIELDS.intersection(fields):
            if fields[name] in (None, "", []):
                continue
            if name == "system" and (has_turns or kind.name == "chat"):
                prompt = with_system(prompt, fields[name])
            elif parameter_fields.applies_to(name, kind):
                added[name] = parameter_fields.read_parameter(name, fields[name])
            else:
                self._note(name, f"The field `{name}` does not suit {kind.name}, and is not sent.")
        if not (added.get("tools") or params.get("tools") or self._has_tools):
            # Servers refuse an empty list of tools, and a `tool_choice` with no tools.
            added = {name: value for name, value in added.items() if name not in TOOL_PARAMETERS}
        return kind, prompt, overlay(without_nulls(added), params)

    def _only_field(self, fields: JsonObject) -> str:
        """Returns the name of the one field that can be the prompt."""
        excluded = self._non_prompt_fields()
        candidates = [name for name in fields if name not in excluded]
        # A list of objects is a whole data set under one key, or a chat in another layout.
        if len(candidates) != 1 or _is_list_of_objects(fields[candidates[0]]):
            raise MissingField("prompt")
        return candidates[0]


def _kind_of_batch_line(url: Any, body: JsonObject, job_kind: Kind) -> Kind:
    """Goes by the line's `url`, or else by the key that holds its prompt."""
    if url is None:
        # Other kinds use these tasks' keys too, so the key would point to the wrong one.
        if job_kind.name in ("score", "classify", "likelihood") and "messages" not in body:
            return job_kind
        for kind in KINDS.values():
            if body.get(kind.prompt_key):
                return kind
        return job_kind

    path = "/" + str(url).strip("/")
    endpoint = re.sub(r"^/v[12]/", "/", path)
    for kind in KINDS.values():
        if kind.endpoint == endpoint:
            return kind
    supported = ", ".join(dict.fromkeys(f"/v1{kind.endpoint}" for kind in KINDS.values()))
    raise InvalidRecord(f"The url {str(url)[:100]} is not supported. Use one of {supported}.")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
