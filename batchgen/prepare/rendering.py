"""Turns a record's fields into its id and its request."""

import contextlib
from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.jsontext import JsonObject
from batchgen.prepare.condition import Condition
from batchgen.prepare.parameters import as_object, modernised, parameters, parsed, without_nulls
from batchgen.prepare.providers import lines
from batchgen.prepare.template import MissingField, Template
from batchgen.records import ErrorCode, InvalidRecord, Record, overlay
from batchgen.requests import answer_schema
from batchgen.requests.base import Kind
from batchgen.requests.chat import is_chat, with_system
from batchgen.requests.generation import Generation
from batchgen.requests.kinds import KINDS
from batchgen.requests.vllm_parameters import VLLM_PARAMETERS
from batchgen.sources import media
from batchgen.sources.base import RawRecord
from batchgen.sources.files import partition_fields
from batchgen.sources.names import FieldNames, normal
from batchgen.spec.job import Job
from batchgen.spec.params import COMMON_PARAMETERS

_ID_FIELDS = ("custom_id", "id")
_REQUEST_FIELDS = ("body", "messages", "prompt")
# These look like parts of the request when they stand beside a prompt.
_BESIDE = frozenset({"system", "tools", "tool_choice", *COMMON_PARAMETERS})
_NOT_PLAIN = _BESIDE | {"body", "messages", "params"}
_MOST_NOTES = 50


class Renderer:
    def __init__(self, job: Job) -> None:
        self._job, self._kind = job, KINDS[job.request.task]
        self.template = Template(job.request.prompt) if job.request.prompt else None
        self.where = Condition(job.input.where) if job.input.where else None
        self._undecided: InvalidRecord | None = None
        self._task, self._keep, self._chunk = job.request.task, job.input.keep, job.input.chunk
        self._model_name = job.model.name
        self._id_fields = (job.input.id_column,) if job.input.id_column else _ID_FIELDS
        self._for_vllm = job.engine.type == "vllm"
        self.notes: dict[str, str] = {}
        try:
            self._params = parameters(self._understood(job.request.fields()))
            self._check_schema(self._params)
        except InvalidRecord as error:
            raise UsageError(f"{error}\nFix the schema under `request` in the job.") from None
        used = sorted(self.template.fields) if self.template else _REQUEST_FIELDS
        named = [job.request.image_field, *(job.input.keep or ())]
        named += [job.input.chunk.field] if job.input.chunk else []
        named += sorted(self.where.fields) if self.where else []
        self.names = FieldNames([*used, *filter(None, named), *self._id_fields])
        self._source = ""
        self._partition: JsonObject = {}
        self.other_models = 0

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        if (
            self._job.input.keep is None
            or "record" in (self._job.input.where or "")
            or (self.template and self.template.sees_any_field)
        ):
            return names
        used = self.names.normal_forms | {"model", "params", "url"}
        if not self.template:
            used |= set(map(normal, (*_BESIDE, *lines.FIELDS)))
            aside = [*self._aside(partition_fields(source)), "model"]
            others = {normal(name) for name in names} - set(map(normal, aside))
            used |= others if len(others) == 1 else set()  # it would be the prompt
        return [name for name in names if normal(name) in used]

    def fields(self, raw: RawRecord, source: str) -> JsonObject:
        if source is not self._source:
            self._source, self._partition = source, self.names.respell(partition_fields(source))
        fields = self.names.respell(raw.fields)
        if self._partition:
            fields = fields | {k: v for k, v in self._partition.items() if k not in fields}
        return fields

    def keeps(self, raw: RawRecord, source: str) -> bool:
        """Ask this before `render`. A record that cannot be judged is kept, as an invalid one."""
        self._undecided = None
        if self.where and not raw.problem:
            try:
                return self.where.holds(self.fields(raw, source))
            except InvalidRecord as error:
                self._undecided = error
        return True

    def render(self, raw: RawRecord, source: str, row: int) -> Record:
        kind = self._task
        if raw.problem:
            text, code = jsontext.dumps(raw.fields), ErrorCode.PARSE_ERROR.value
            return Record(f"{source}:{row}", source, row, text, kind, b"", code, raw.problem)
        fields = self.fields(raw, source)
        id_ = self._id(fields) or f"{source}:{row}"
        keep = self._keep
        if keep is None and (chunk := self._chunk) and "chunk" in fields:
            keep = [name for name in fields if name != chunk.field]  # or each piece would hold all
        kept = jsontext.dumps(
            fields if keep is None else {k: fields[k] for k in keep if k in fields}
        )
        try:
            if self._undecided:
                raise self._undecided
            kind, body = self.request(fields, source)
        except InvalidRecord as error:
            return Record(id_, source, row, kept, kind, b"", error.code.value, str(error))
        return Record(id_, source, row, kept, kind, jsontext.encode(body))

    def request(self, fields: JsonObject, source: str) -> tuple[str, JsonObject]:
        """Returns the name of the request's kind, and its body."""
        request = self._job.request
        kind, prompt, own = self._prompt(fields)
        params = self._params
        if own:
            own = self._understood(own)
            self._check_schema(own)
            params = parameters(overlay(params, own))
        named = own or "model" in fields
        model = self._model(own.get("model"), fields.get("model")) if named else self._model_name
        field = request.image_field if kind.takes_images else None
        images = _images(fields, field) if field else []
        body = {"model": model, **kind.build(prompt, params, request.system, images)}
        if kind.takes_images and (images or not isinstance(prompt, str)):
            media.locate(body, source, self._job.input)
        return kind.name, body

    def _id(self, fields: JsonObject) -> str:
        for name in self._id_fields:
            if (value := fields.get(name)) is not None and value != "":
                return value if isinstance(value, str) else jsontext.as_text(value)
        if not self.template and not self._job.input.id_column and (value := lines.id_in(fields)):
            return jsontext.as_text(value)
        return ""

    def _understood(self, params: JsonObject) -> JsonObject:
        if params.keys() <= VLLM_PARAMETERS:
            return params
        params = modernised(params, for_vllm=self._for_vllm)
        for name in params.keys() - VLLM_PARAMETERS if self._for_vllm else ():
            hint = suggest(name, VLLM_PARAMETERS)
            self.note(name, f"vLLM has no parameter `{name[:100]}`, and will ignore it.{hint}")
        return params

    def note(self, kind: str, text: str) -> None:
        """Keeps the first of each kind of thing that was skipped, ignored or assumed."""
        if len(self.notes) < _MOST_NOTES:
            self.notes.setdefault(kind, text)

    def _prompt(self, fields: JsonObject) -> tuple[Kind, Any, JsonObject]:
        kind = self._kind
        own = as_object(fields["params"], "params") if "params" in fields else {}
        if self.template:
            return kind, self.template.render(fields), own
        if chunk := self._chunk:
            if fields.get(chunk.field) is None or "chunk" not in fields:
                raise MissingField(chunk.field)
            return kind, fields["chunk"], own
        prompt = fields.get("prompt")
        if type(prompt) is str and _NOT_PLAIN.isdisjoint(fields) and not is_chat(prompt):
            return kind, prompt, own  # most records are like this
        body, url = fields.get("body"), fields.get("url")
        is_plain = fields.get("messages") or fields.get("prompt") is not None
        if not isinstance(body, dict) and not is_plain and (holder := lines.holder_in(fields)):
            body, left_out = lines.translate(holder, without_nulls(fields[holder]), kind.name)
            url, own = None, {} if holder == "params" else own
            for name in left_out:
                self.note(
                    name, f"`{holder}.{name}` has no place in an OpenAI request, and is ignored."
                )
        if isinstance(body, dict):
            kind = _kind_of_batch_line(url, body, kind)
            if (prompt := body.get(kind.prompt_key)) is None:
                raise MissingField(f"body.{kind.prompt_key}")
            return kind, kind.prompt_of_body(prompt), own | without_nulls(body)
        if fields.get("messages"):
            return self._chat(fields, "messages", own)
        if fields.get("messages") is not None and fields.get("prompt") is None:
            return kind, "", own
        name = "prompt" if "prompt" in fields else self._only_field(fields)
        if (prompt := fields[name]) is None:
            raise MissingField(name)
        if is_chat(prompt):
            return self._chat(fields, name, own)
        if isinstance(prompt, dict) or _is_list_of_objects(prompt):
            self.note("json", f"The field `{name}` is sent as JSON text. Else, set request.prompt.")
        prompt = kind.prompt_of_field(prompt)
        if name == "prompt" and not _BESIDE.isdisjoint(fields):
            return kind, *self._with_neighbours(fields, kind, prompt, own)
        return kind, prompt, own

    def _chat(self, fields: JsonObject, name: str, own: JsonObject) -> tuple[Kind, Any, JsonObject]:
        if not isinstance(self._kind, Generation):
            raise InvalidRecord(
                f"`{name}` is a chat, which does not suit {self._kind.name}. Set request.prompt."
            )
        chat = KINDS["chat"]
        return chat, *self._with_neighbours(fields, chat, chat.prompt_of_body(fields[name]), own)

    def _with_neighbours(
        self, fields: JsonObject, kind: Kind, prompt: Any, own: JsonObject
    ) -> tuple[Any, JsonObject]:
        """Takes a chat's system prompt and tools from the fields beside it."""
        given = {
            name: fields[name]
            for name in _BESIDE & fields.keys()
            if fields[name] not in (None, "", [])
        }
        if kind.name == "chat":
            if tools := parsed(given.pop("tools", None), "tools", "["):
                choice = parsed(given.pop("tool_choice", None), "tool_choice", "{")
                own = without_nulls({"tools": tools, "tool_choice": choice}) | own
            if system := given.pop("system", None):
                prompt = with_system(prompt, system)
        for name in given:
            self.note(
                name, f"The field `{name}` is not sent. To send it, put it in a `params` object."
            )
        return prompt, own

    def _aside(self, partition: JsonObject) -> set[str]:
        """Returns the fields that are never taken for the prompt."""
        model = "model" if self._job.model.adapters else None
        path = "path" if self._job.input.format == "document" else None
        named = (path, *self._id_fields, *partition, "params", self._job.request.image_field, model)
        return set(filter(None, named))

    def _only_field(self, fields: JsonObject) -> str:
        aside = self._aside(self._partition)
        others = [name for name in fields if name not in aside]
        # A list of objects is a whole data set under one key, or a chat in another layout.
        if len(others) != 1 or _is_list_of_objects(fields[others[0]]):
            raise MissingField("prompt")
        return others[0]

    def _model(self, in_request: Any, in_record: Any) -> Any:
        model = self._job.model
        named = in_request or in_record
        if not named or named == model.name:
            return model.name
        if isinstance(named, str) and named in model.adapters:
            return named
        # Under a template, a column named `model` may well be about cars.
        self.other_models += bool(in_request or model.adapters or not self.template)
        return model.name

    @staticmethod
    def _check_schema(params: JsonObject) -> None:
        if schema := answer_schema.schema_of(params):
            answer_schema.check_schema(schema)


def _kind_of_batch_line(url: Any, body: JsonObject, default: Kind) -> Kind:
    if url is None:
        return next((kind for kind in KINDS.values() if body.get(kind.prompt_key)), default)
    for kind in KINDS.values():
        if f"/{str(url).strip('/')}".removeprefix("/v1") == kind.endpoint:
            return kind
    supported = ", ".join(f"/v1{kind.endpoint}" for kind in KINDS.values())
    raise InvalidRecord(f"The url {str(url)[:100]} is not supported. Use one of {supported}.")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _images(fields: JsonObject, name: str) -> list[JsonObject]:
    images = fields.get(name)
    if isinstance(images, str) and images.startswith("["):
        with contextlib.suppress(ValueError):
            images = jsontext.parse(images)
    if not images:
        raise MissingField(name)
    return [media.image_part(image) for image in (images if isinstance(images, list) else [images])]
