"""Turns a record's fields into its id, its kept fields and its request."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.jsontext import JsonObject
from batchgen.records import PROGRAM, ErrorCode, InvalidRecord, Record, overlay
from batchgen.render.cells import MADE_FIELDS, WithCells
from batchgen.render.condition import Condition, takes_failed
from batchgen.render.neighbours import BESIDE
from batchgen.render.parameters import modernised, parameters
from batchgen.render.prompts import MEANINGFUL, Prompts, images_in, items_in
from batchgen.render.providers import lines
from batchgen.render.record_models import RecordModels
from batchgen.render.sandbox import MissingField
from batchgen.requests import answer_schema
from batchgen.requests.base import Kind
from batchgen.requests.kinds import KINDS
from batchgen.requests.known_parameters import KNOWN_PARAMETERS, meant_by
from batchgen.requests.vllm_parameters import VLLM_PARAMETERS
from batchgen.sources import media
from batchgen.sources.base import RawRecord
from batchgen.sources.files import partition_fields
from batchgen.sources.names import FieldNames, normal
from batchgen.sources.result_fields import CARRIED
from batchgen.spec.job import Job
from batchgen.spec.literal import without_marks

_ID_FIELDS = ("custom_id", "id")
MAX_NOTES = 50


class Renderer:
    def __init__(self, job: Job, alias: str | None = None) -> None:
        """`alias` is what `first_alias` found. With None, it is the first other name met."""
        self.models = RecordModels(job, alias)
        self._job, spec, request = job, job.input, job.request
        self.prompts = Prompts(job, self.note, lambda: self._aside(self._partition))
        self.template = self.prompts.template
        self.where = Condition(spec.where) if spec.where else None
        self.takes_failed = takes_failed(spec)
        self._has_program = bool(request.program)
        self.sees_any_field = self._has_program or any(
            one.sees_any_field for one in (*self.prompts.templates, self.where) if one
        )
        self._tests_values = bool(self.where) or not all(t.is_plain for t in self.prompts.templates)
        self.made_fields = MADE_FIELDS[:2] * bool(spec.each) + MADE_FIELDS[2:] * bool(spec.chunk)
        self._system = request.system and without_marks(request.system)
        self.undecided: InvalidRecord | None = None  # why `keeps` could not judge its record
        self._task, self._keep, self._each = request.task, spec.keep, spec.each
        self._model_name, self._weighs_labels = job.model.name, request.kind != request.task
        self._id_fields = (spec.id_column,) if spec.id_column else _ID_FIELDS
        # Unless `input.keep` names them, these are left out, or each piece would hold the whole.
        self._wholes = set(filter(None, [spec.each, spec.chunk.field if spec.chunk else None]))
        self._for_vllm = job.engine.traits.speaks_vllm
        self.notes: dict[str, str] = {}
        try:
            self._params = parameters(self._understood(request.fields(), KINDS[request.task]))
            self._check_schema(self._params)
        except InvalidRecord as error:
            raise UsageError(f"{error}\nFix the schema under `request` in the job.") from None
        self.job_notes = dict(self.notes)
        named = [*self.prompts.fields, request.image_field, *sorted(self._wholes)]
        named += [name.partition(".")[0] for name in named if name and "." in name]
        named += [*(spec.keep or ()), *sorted(self.where.fields if self.where else ())]
        named += ["model"] if job.model.adapters else []
        self.names = FieldNames([*filter(None, named), *self._id_fields])
        self._source = ""
        self._partition: JsonObject = {}
        self._has_misleading_folder = False  # its field has the name of a part of a request
        self.other_models = 0

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        if self._keep is None or self.sees_any_field:
            return names
        used = self.names.normal_forms | {"model", "params", "url"}
        if not self.template:
            used |= set(map(normal, (*BESIDE, *lines.FIELDS)))
            aside = [*self._aside(partition_fields(source)), "model"]
            others = {normal(name) for name in names} - set(map(normal, aside))
            used |= others if len(others) == 1 else set()  # it would be the prompt
        return [name for name in names if normal(name) in used]

    def fields(self, raw: RawRecord, source: str) -> JsonObject:
        if source is not self._source:
            self._source, self._partition = source, self.names.respell(partition_fields(source))
            self._has_misleading_folder = any(
                normal(name) in MEANINGFUL for name in self._partition
            )
        fields = raw.fields if raw.is_result else self.names.respell(raw.fields)
        folders = self._partition and {k: v for k, v in self._partition.items() if k not in fields}
        if folders:
            fields = fields | folders
        has_cells = self._tests_values and not raw.is_result
        if has_cells and raw.has_cells:
            return WithCells(fields, fields.keys() - self.made_fields, folders)
        if folders and (has_cells or self._has_misleading_folder):
            return WithCells(fields, folders if has_cells else (), folders)
        return fields

    def keeps(self, raw: RawRecord, source: str) -> bool:
        """Ask this before `render`. A record that cannot be judged is kept, as an invalid one."""
        self.undecided = None
        if self.where and not raw.problem:
            try:
                return self.where.holds(self.fields(raw, source))
            except InvalidRecord as error:
                self.undecided = error
        return True

    def render(self, raw: RawRecord, source: str, row: int, whole_row: int | None = None) -> Record:
        """The pieces of a record with no id share one, which is made from its `whole_row`."""
        return self.render_with_error(raw, source, row, whole_row, self.undecided)[0]

    def render_with_error(
        self,
        raw: RawRecord,
        source: str,
        row: int,
        whole_row: int | None = None,
        undecided: InvalidRecord | None = None,
    ) -> tuple[Record, InvalidRecord | None]:
        """Also returns what kept a parsed record from becoming a request."""
        kind = self._task
        if raw.problem:
            # A line that cannot be parsed may hold the very fields that `keep` leaves out.
            known = {name: value for name, value in raw.fields.items() if name != "raw"}
            is_document = self._job.input.format == "document"
            if self._keep is None:
                text = jsontext.dumps(raw.fields)
            else:
                text = jsontext.dumps(self._kept(known, False) if is_document else {})
            id_ = (is_document and self._id(known)) or f"{source}:{row}"
            code = ErrorCode.PARSE_ERROR.value
            return Record(id_, source, row, text, kind, b"", code, raw.problem), None
        fields = self.fields(raw, source)
        id_ = self._id(fields) or f"{source}:{row if whole_row is None else whole_row}"
        is_whole = self._keep is None and not self._wholes and not raw.is_result
        kept = jsontext.dumps(fields if is_whole else self._kept(fields, raw.is_result))
        try:
            if undecided:
                raise undecided
            kind, body = self.request(fields, source, raw.is_result)
        except InvalidRecord as error:
            shown = error
            if raw.has_cells and isinstance(error, MissingField):
                shown = self.prompts.about_cells(error, fields)
            return Record(id_, source, row, kept, kind, b"", shown.code.value, str(shown)), error
        return Record(id_, source, row, kept, kind, jsontext.encode(body)), None

    def request(
        self, fields: JsonObject, source: str, is_result: bool = False
    ) -> tuple[str, JsonObject]:
        """Returns the name of the request's kind, and its body."""
        request = self._job.request
        if self._each and "item_index" not in fields:
            items_in(fields, self._each)  # says why it has no items
        if self._has_program:
            return PROGRAM, self._for_program(fields, fields["source"] if is_result else source)
        kind, prompt, own = self.prompts.find(fields)
        params, model = self.parameters_with(own, kind) if own else self._params, self._model_name
        # An earlier job's `model` says what answered there, and chooses nothing here.
        may_name = ("model" in own or "model" in fields) and not is_result
        if may_name and (named := self.models.named_in(fields)):
            model = self.models.answering(named)
            self.other_models += model != named
        field = request.image_field if kind.takes_images else None
        images = images_in(fields, field) if field else []
        body = {"model": model, **kind.build(prompt, params, self._system, images)}
        if images or not isinstance(prompt, str):
            media.locate(body, fields["source"] if is_result else source, self._job.input)
        if self._weighs_labels and kind.name in ("chat", "completion"):
            return f"{kind.name}_labels", body
        return kind.name, body

    def parameters_with(
        self, own: JsonObject, kind: Kind, drops: Collection[str] = ()
    ) -> JsonObject:
        """Returns the job's parameters, less `drops`, under those of a record or a program."""
        self._check_names(own, kind)
        own = self._understood(own, kind)
        self._check_schema(own)
        jobs = {k: v for k, v in self._params.items() if k not in drops} if drops else self._params
        return parameters(overlay(jobs, own))

    def _for_program(self, fields: JsonObject, source: str) -> JsonObject:
        """The paths of a program's images are relative to its record's file."""
        return {"record": fields} | ({"source": source} if self._job.input.media_paths else {})

    def note(self, kind: str, text: str) -> None:
        """Keeps the first of each kind of thing that was skipped, ignored or assumed."""
        if len(self.notes) < MAX_NOTES:
            self.notes.setdefault(kind, text)

    @contextmanager
    def separate_notes(self) -> Iterator[dict[str, str]]:
        """Gives the notes that are made meanwhile, and leaves them out of `notes`."""
        earlier = self.notes
        self.notes = {}
        try:
            yield self.notes
        finally:
            self.notes = earlier

    def _kept(self, fields: JsonObject, is_result: bool) -> JsonObject:
        names: Any = self._keep
        if names is None:
            names = carried_by(self._job) if is_result else fields
        kept = {name: fields[name] for name in names if name in fields}
        if is_result:
            if len(kept.get("texts") or ()) == 1 and self._keep is None:
                del kept["texts"]
            kept |= {"input": kept["input"].own} if "input" in kept else {}
            kept = {name: value for name, value in kept.items() if value is not None}
        if self._keep is None and ("item_index" in fields or "chunk_index" in fields):
            for name in self._wholes:
                kept = _without(kept, [name] if name in kept else name.split("."))
        return kept

    def _id(self, fields: JsonObject) -> str:
        for name in self._id_fields:
            if (value := fields.get(name)) is not None and value != "":
                return value if isinstance(value, str) else jsontext.as_text(value)
        is_request = not (self._job.request.makes_requests or self._job.input.id_column)
        if is_request and (value := lines.id_in(fields)):
            return jsontext.as_text(value)
        return ""

    def _check_names(self, own: JsonObject, kind: Kind) -> None:
        """A name that the job itself uses has been checked there."""
        for name in sorted(own.keys() - VLLM_PARAMETERS - self._params.keys()):
            meant = meant_by(name, kind if self._for_vllm else None)
            if meant or (self._job.request.makes_requests and name not in KNOWN_PARAMETERS):
                fix = "If `params` is only data, rename it. To send that key, put it in extra_body."
                raise InvalidRecord(
                    f"The record's parameter `{name[:100]}` is not one that the engine is known "
                    f"to take. {f'Did you mean `{meant}`?' if meant else fix}"
                )

    def _understood(self, params: JsonObject, kind: Kind) -> JsonObject:
        if params.keys() <= VLLM_PARAMETERS:
            return params
        params = modernised(params, for_vllm=self._for_vllm)
        for name in params.keys() - VLLM_PARAMETERS - kind.parameters if self._for_vllm else ():
            hint = suggest(name, VLLM_PARAMETERS | kind.parameters)
            self.note(name, f"vLLM has no parameter `{name[:100]}`, and will ignore it.{hint}")
        return params

    def _aside(self, partition: JsonObject) -> set[str]:
        """Returns the fields that are never taken for the prompt."""
        model = "model" if self._job.model.adapters else None
        path = "path" if self._job.input.format == "document" else None
        second = self.prompts.second.fields if self.prompts.second else ()
        named = (path, *self._id_fields, *partition, "params", self._job.request.image_field, model)
        return {*filter(None, named), *second}

    @staticmethod
    def _check_schema(params: JsonObject) -> None:
        if schema := answer_schema.schema_of(params):
            answer_schema.check_schema(schema)


def _without(holder: Any, path: list[str]) -> Any:
    """Returns a copy that lacks the value at `path`. A cell that holds it goes whole."""
    name, *rest = path
    if not isinstance(holder, dict) or name not in holder:
        return holder
    if rest and isinstance(holder[name], dict):
        return holder | {name: _without(holder[name], rest)}
    return {key: value for key, value in holder.items() if key != name}


def carried_by(job: Job) -> list[str]:
    """Returns the fields of an earlier job's row that this one keeps by default."""
    is_candidate = job.input.each in ("texts", "answers")  # `text` would be the first one's
    left_out = ("text", "texts", "answer") if is_candidate else ()
    return [name for name in (*CARRIED, *MADE_FIELDS) if name not in left_out]
