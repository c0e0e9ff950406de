"""Turns a record's fields into its id and its request."""

import contextlib
from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.prepare.template import MissingField, Template
from batchgen.records import ErrorCode, InvalidRecord, Record, overlay
from batchgen.requests import answer_schema
from batchgen.requests.base import Kind
from batchgen.requests.generation import Generation
from batchgen.requests.kinds import KINDS, PROMPT_KEYS
from batchgen.sources import media
from batchgen.sources.base import RawRecord
from batchgen.sources.files import partition_fields
from batchgen.sources.names import FieldNames, normal
from batchgen.spec.job import Job

_ID_FIELDS = ("custom_id", "id")
_REQUEST_FIELDS = ("body", "messages", "prompt")
_NOT_PARAMETERS = frozenset({"model", "stream", "stream_options", *PROMPT_KEYS})


class Renderer:
    def __init__(self, job: Job) -> None:
        self._job, self._kind = job, KINDS[job.request.task]
        self.template = Template(job.request.prompt) if job.request.prompt else None
        self._id_fields = (job.input.id_column,) if job.input.id_column else _ID_FIELDS
        self._params = _parameters(job.request.fields())
        try:
            self._check_schema(self._params)
        except InvalidRecord as error:
            raise UsageError(f"{error}\nFix the schema under `request` in the job.") from None
        used = sorted(self.template.fields) if self.template else _REQUEST_FIELDS
        named = [job.request.image_field, *(job.input.keep or ())]
        self.names = FieldNames([*used, *filter(None, named), *self._id_fields])
        self._source = ""
        self._partition: JsonObject = {}
        self.other_models = 0

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        if self._job.input.keep is None or (self.template and self.template.sees_any_field):
            return names
        used = self.names.normal_forms | {"model", "params", "url"}
        if not self.template:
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

    def render(self, raw: RawRecord, source: str, row: int) -> Record:
        kind = self._job.request.task
        if raw.problem:
            text, code = jsontext.dumps(raw.fields), ErrorCode.PARSE_ERROR.value
            return Record(f"{source}:{row}", source, row, text, kind, b"", code, raw.problem)
        fields = self.fields(raw, source)
        id_ = self._id(fields) or f"{source}:{row}"
        keep = self._job.input.keep
        kept = jsontext.dumps(
            fields if keep is None else {k: fields[k] for k in keep if k in fields}
        )
        try:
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
            self._check_schema(own)
            params = _parameters(overlay(params, own))
        model = self._model(own.get("model"), fields.get("model"))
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
        return ""

    def _prompt(self, fields: JsonObject) -> tuple[Kind, Any, JsonObject]:
        kind, own = self._kind, _object(fields.get("params"))
        if self.template:
            return kind, self.template.render(fields), own
        if isinstance(body := fields.get("body"), dict):
            kind = _kind_of_batch_line(fields.get("url"), body, kind)
            if (prompt := body.get(kind.prompt_key)) is None:
                raise MissingField(f"body.{kind.prompt_key}")
            return kind, kind.prompt_of_body(prompt), own | _without_nulls(body)
        if fields.get("messages"):
            if not isinstance(kind, Generation):
                raise InvalidRecord(f"`messages` does not suit {kind.name}. Set request.prompt.")
            return KINDS["chat"], KINDS["chat"].prompt_of_body(fields["messages"]), own
        if fields.get("messages") is not None and fields.get("prompt") is None:
            return kind, "", own
        name = "prompt" if "prompt" in fields else self._only_field(fields)
        if (prompt := fields[name]) is None:
            raise MissingField(name)
        return kind, kind.prompt_of_field(prompt), own

    def _aside(self, partition: JsonObject) -> set[str]:
        """Returns the fields that are never taken for the prompt."""
        model = "model" if self._job.model.adapters else None
        named = (*self._id_fields, *partition, "params", self._job.request.image_field, model)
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


def _parameters(fields: JsonObject) -> JsonObject:
    return {key: fields[key] for key in sorted(fields) if key not in _NOT_PARAMETERS}


def _object(value: Any) -> JsonObject:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = jsontext.parse(value)
        except ValueError as error:
            raise InvalidRecord(f"`params` is not valid JSON: {error}") from None
    return _without_nulls(value) if isinstance(value, dict) else {}


def _without_nulls(fields: JsonObject) -> JsonObject:
    """Parquet fills the keys that a row does not have with nulls."""
    return {key: value for key, value in fields.items() if value is not None}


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
