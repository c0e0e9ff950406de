"""Turns a record's fields into its id, its kept fields and its request."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.jsontext import JsonObject
from batchgen.records import PROGRAM, ErrorCode, InvalidRecord, Record, overlay
from batchgen.render.cells import CHUNK_FIELDS, ITEM_AND_CHUNK_FIELDS, ITEM_FIELDS, WithCells
from batchgen.render.cheap_texts import CheapTexts
from batchgen.render.condition import Condition, takes_failed
from batchgen.render.field_values import images_in, items_in
from batchgen.render.parameter_fields import PARAMETER_FIELDS
from batchgen.render.parameters import modernised, sorted_parameters
from batchgen.render.prompts import REQUEST_FIELDS, Prompts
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
from batchgen.spec.literal import without_raw_tags

_ID_FIELDS = ("custom_id", "id")
MAX_NOTES = 50


class Renderer:
    """Renders one job's records. It keeps state between calls, so threads may not share one."""

    def __init__(self, job: Job, alias: str | None = None) -> None:
        """`alias` is what `first_alias` returned: see `RecordModels`."""
        spec = job.input
        request = job.request
        self._job = job
        self._task = request.task
        self._keep = spec.keep
        self._each = spec.each
        self._model_name = job.model.name
        self._for_vllm = job.engine.traits.speaks_vllm
        self._has_program = bool(request.program)
        self._weighs_labels = request.kind != request.task
        self._id_fields = (spec.id_column,) if spec.id_column else _ID_FIELDS
        self._system = without_raw_tags(request.system) if request.system else None

        self.models = RecordModels(job, alias)
        self.prompts = Prompts(job, self.note, lambda: self._non_prompt_fields(self._folder_fields))
        self.template = self.prompts.template
        self._cheap_texts = CheapTexts(job, self.prompts) if job.cascade else None
        self.where = Condition(spec.where) if spec.where else None
        self.takes_failed = takes_failed(spec)

        templates = self.prompts.templates
        self.sees_any_field = (
            self._has_program
            or any(template.sees_any_field for template in templates)
            or (self.where is not None and self.where.sees_any_field)
        )
        # A cell's type matters only where Jinja computes with it. A plain template just prints.
        self._needs_cells = bool(self.where) or not all(template.is_plain for template in templates)

        # The fields that `input.each` and `input.chunk` add, and those that they split. A split
        # field is kept only if `input.keep` names it, or every item and chunk would hold it whole.
        self.made_fields: tuple[str, ...] = ()
        self._split_fields: set[str] = set()
        if spec.each:
            self.made_fields += ITEM_FIELDS
            self._split_fields.add(spec.each)
        if spec.chunk:
            self.made_fields += CHUNK_FIELDS
            self._split_fields.add(spec.chunk.field)
        self.names = FieldNames(self._used_field_names())

        self.notes: dict[str, str] = {}
        self._params = self._job_parameters()
        self.job_notes = dict(self.notes)

        self.where_error: InvalidRecord | None = None  # why `keeps` could not judge its last record
        self.other_models = 0  # counts the records that named the job's model by another name
        # These three are about the file of the latest record.
        self._source = ""
        self._folder_fields: JsonObject = {}  # from folders such as `lang=de/`
        self._has_misleading_folder = False  # such as `model=x/`, which must not shape the request

    def _used_field_names(self) -> list[str]:
        """Returns the fields that the job names, as it spells them."""
        names = self.prompts.fields
        if self._job.request.image_field:
            names.append(self._job.request.image_field)
        names += sorted(self._split_fields)
        names += [name.partition(".")[0] for name in names if "." in name]
        names += self._keep or ()
        if self.where:
            names += sorted(self.where.fields)
        if self._job.model.adapters:
            names.append("model")
        names += self._id_fields
        return [name for name in names if name]

    def _job_parameters(self) -> JsonObject:
        try:
            params = self._for_engine(self._job.request.fields(), KINDS[self._task])
            params = sorted_parameters(params)
            _check_schema(params)
        except InvalidRecord as error:
            raise UsageError(f"{error}\nFix the schema under `request` in the job.") from None
        return params

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        """Returns those of a file's fields whose values the job uses."""
        if self._keep is None or self.sees_any_field:
            return names
        used = self.names.normal_forms | {"model", "params", "url"}
        if not self.template:
            used |= {normal(name) for name in (*PARAMETER_FIELDS, *lines.FIELDS)}
            excluded = self._non_prompt_fields(partition_fields(source)) | {"model"}
            candidates = set(map(normal, names)) - set(map(normal, excluded))
            if len(candidates) == 1:  # the only other field is the prompt
                used |= candidates
        return [name for name in names if normal(name) in used]

    def fields(self, raw: RawRecord, source: str) -> JsonObject:
        """Returns a record's fields as the job spells them, with those that its folders give."""
        if source is not self._source:
            self._source = source
            self._folder_fields = self.names.respell(partition_fields(source))
            self._has_misleading_folder = any(
                normal(name) in REQUEST_FIELDS for name in self._folder_fields
            )
        fields = raw.fields if raw.is_result else self.names.respell(raw.fields)
        from_folders = self._folder_fields
        if from_folders:  # a record's own field wins
            from_folders = {k: v for k, v in from_folders.items() if k not in fields}
        if from_folders:
            fields = fields | from_folders

        needs_cells = self._needs_cells and not raw.is_result
        if needs_cells and raw.has_cells:
            cells = fields.keys() - self.made_fields
            return WithCells(fields, cells, from_folders)
        if from_folders and needs_cells:  # a folder's value is text, as a cell is
            return WithCells(fields, cells=from_folders, from_folders=from_folders)
        if from_folders and self._has_misleading_folder:
            return WithCells(fields, cells=(), from_folders=from_folders)
        return fields

    def keeps(self, raw: RawRecord, source: str) -> bool:
        """Applies `input.where`. Call it before `render`.

        A record on which the condition fails is kept, and `render` then makes it invalid.
        """
        self.where_error = None
        if self.where and not raw.problem:
            try:
                return self.where.holds(self.fields(raw, source))
            except InvalidRecord as error:
                self.where_error = error
        return True

    def render(self, raw: RawRecord, source: str, row: int, id_row: int | None = None) -> Record:
        """A record with no id gets one from its row, or from `id_row` if that is given.

        That is how the items and chunks of one record share an id.
        """
        record, _ = self.render_with_error(raw, source, row, id_row, self.where_error)
        return record

    def render_with_error(
        self,
        raw: RawRecord,
        source: str,
        row: int,
        id_row: int | None = None,
        where_error: InvalidRecord | None = None,
    ) -> tuple[Record, InvalidRecord | None]:
        """Also returns the error that kept a parsed record from becoming a request."""
        if raw.problem:
            return self._unparsed_record(raw, source, row), None
        fields = self.fields(raw, source)
        if id_row is None:
            id_row = row
        id_ = self._id(fields) or f"{source}:{id_row}"
        keeps_all = self._keep is None and not self._split_fields and not raw.is_result
        kept = jsontext.dumps(fields if keeps_all else self._kept(fields, raw.is_result))
        try:
            if where_error:
                raise where_error
            kind, body = self.request(fields, source, raw.is_result)
        except InvalidRecord as error:
            shown = error
            if raw.has_cells and isinstance(error, MissingField):
                shown = self.prompts.error_for_cells(error, fields)
            record = Record(
                id=id_,
                source=source,
                row=row,
                input=kept,
                kind=self._task,
                body=b"",
                error_code=shown.code.value,
                error_message=str(shown),
            )
            return record, error
        if self._cheap_texts:
            text = self._cheap_texts.of(fields, kind, body)
            return Record(
                id_, source, row, kept, kind, jsontext.encode(body), cheap_text=text
            ), None
        return Record(id_, source, row, kept, kind, jsontext.encode(body)), None

    def _unparsed_record(self, raw: RawRecord, source: str, row: int) -> Record:
        is_document = self._job.input.format == "document"
        known = {name: value for name, value in raw.fields.items() if name != "raw"}
        if self._keep is None:
            kept = raw.fields
        elif is_document:
            kept = self._kept(known, is_result=False)
        else:  # the raw text may hold the very fields that `input.keep` leaves out
            kept = {}
        id_ = self._id(known) if is_document else ""
        return Record(
            id=id_ or f"{source}:{row}",
            source=source,
            row=row,
            input=jsontext.dumps(kept),
            kind=self._task,
            body=b"",
            error_code=ErrorCode.PARSE_ERROR.value,
            error_message=raw.problem,
        )

    def request(
        self, fields: JsonObject, source: str, is_result: bool = False
    ) -> tuple[str, JsonObject]:
        """Returns the name of the request's kind, and its body."""
        if self._each and "item_index" not in fields:
            items_in(fields, self._each)  # raises the reason that the record was not split
        if self._has_program:
            return PROGRAM, self._program_body(fields, fields["source"] if is_result else source)

        kind, prompt, record_params = self.prompts.find(fields)
        params = self.parameters_with(record_params, kind) if record_params else self._params

        model = self._model_name
        # An earlier job's `model` says what answered there, and chooses nothing here.
        if ("model" in record_params or "model" in fields) and not is_result:
            named = self.models.named_in(fields)
            if named:
                model = self.models.answering(named)
                if model != named:
                    self.other_models += 1

        images: list[JsonObject] = []
        image_field = self._job.request.image_field
        if image_field and kind.takes_images:
            images = images_in(fields, image_field)
        body = {"model": model, **kind.build(prompt, params, self._system, images)}
        if images or not isinstance(prompt, str):
            media.locate(body, fields["source"] if is_result else source, self._job.input)
        if self._weighs_labels and kind.name in ("chat", "completion"):
            return f"{kind.name}_labels", body
        return kind.name, body

    def parameters_with(
        self, overrides: JsonObject, kind: Kind, drops: Collection[str] = ()
    ) -> JsonObject:
        """Returns the job's parameters, less `drops`, with a record's or a program's on top."""
        self._check_names(overrides, kind)
        overrides = self._for_engine(overrides, kind)
        _check_schema(overrides)
        job_params = self._params
        if drops:
            job_params = {key: value for key, value in job_params.items() if key not in drops}
        return sorted_parameters(overlay(job_params, overrides))

    def _program_body(self, fields: JsonObject, source: str) -> JsonObject:
        if self._job.input.media_paths:  # a program's image paths are relative to the record's file
            return {"record": fields, "source": source}
        return {"record": fields}

    def note(self, kind: str, text: str) -> None:
        """Keeps the first of each kind of thing that was skipped, ignored or assumed."""
        if len(self.notes) < MAX_NOTES:
            self.notes.setdefault(kind, text)

    @contextmanager
    def separate_notes(self) -> Iterator[dict[str, str]]:
        """Collects the notes that are made inside the block, and leaves them out of `notes`."""
        earlier = self.notes
        self.notes = {}
        try:
            yield self.notes
        finally:
            self.notes = earlier

    def _kept(self, fields: JsonObject, is_result: bool) -> JsonObject:
        """Returns the fields that go in the row's `input` column."""
        names: Iterable[str]
        if self._keep is not None:
            names = self._keep
        elif is_result:
            names = carried_by(self._job)
        else:
            names = fields
        kept = {name: fields[name] for name in names if name in fields}

        if is_result:
            if self._keep is None and len(kept.get("texts") or ()) == 1:
                del kept["texts"]  # it only repeats `text`
            if "input" in kept:
                kept["input"] = kept["input"].own
            kept = {name: value for name, value in kept.items() if value is not None}

        was_split = "item_index" in fields or "chunk_index" in fields
        if self._keep is None and was_split:
            for name in self._split_fields:
                path = [name] if name in kept else name.split(".")
                kept = _without(kept, path)
        return kept

    def _id(self, fields: JsonObject) -> str:
        """Returns the record's own id, or "" if it has none."""
        for name in self._id_fields:
            value = fields.get(name)
            if value is not None and value != "":
                return value if isinstance(value, str) else jsontext.as_text(value)
        if self._job.request.makes_requests or self._job.input.id_column:
            return ""
        line_id = lines.id_in(fields)
        return jsontext.as_text(line_id) if line_id else ""

    def _check_names(self, params: JsonObject, kind: Kind) -> None:
        """Refuses a misspelt parameter. A name that the job uses too has been checked there."""
        for name in sorted(params.keys() - VLLM_PARAMETERS - self._params.keys()):
            if meant := meant_by(name, kind if self._for_vllm else None):
                fix = f"Did you mean `{meant}`?"
            elif self._job.request.makes_requests and name not in KNOWN_PARAMETERS:
                fix = "If `params` is only data, rename it. To send that key, put it in extra_body."
            else:
                continue
            raise InvalidRecord(
                f"The record's parameter `{name[:100]}` is not one that the engine is known "
                f"to take. {fix}"
            )

    def _for_engine(self, params: JsonObject, kind: Kind) -> JsonObject:
        """Returns the parameters as the engine takes them, and notes any that vLLM will ignore."""
        if params.keys() <= VLLM_PARAMETERS:
            return params
        params = modernised(params, for_vllm=self._for_vllm)
        if self._for_vllm:
            for name in params.keys() - VLLM_PARAMETERS - kind.parameters:
                hint = suggest(name, VLLM_PARAMETERS | kind.parameters)
                self.note(name, f"vLLM has no parameter `{name[:100]}`, and will ignore it.{hint}")
        return params

    def _non_prompt_fields(self, folder_fields: JsonObject) -> set[str]:
        """Returns the fields that are never taken for the prompt."""
        job = self._job
        names = {*self._id_fields, *folder_fields, "params"}
        if job.input.format == "document":
            names.add("path")
        if job.request.image_field:
            names.add(job.request.image_field)
        if job.model.adapters:
            names.add("model")
        names.discard("")
        if self.prompts.paired_template:
            names |= self.prompts.paired_template.fields
        return names


def _check_schema(params: JsonObject) -> None:
    if schema := answer_schema.schema_of(params):
        answer_schema.check_schema(schema)


def _without(value: Any, path: list[str]) -> Any:
    """Returns a copy with nothing at `path`. If the path leads into a cell, the whole cell goes."""
    name, *rest = path
    if not isinstance(value, dict) or name not in value:
        return value
    if rest and isinstance(value[name], dict):
        return value | {name: _without(value[name], rest)}
    return {key: inner for key, inner in value.items() if key != name}


def carried_by(job: Job) -> list[str]:
    """Returns the fields of an earlier job's row that this job keeps by default."""
    left_out: tuple[str, ...] = ()
    if job.input.each in ("texts", "answers"):
        # Each record is one of several samples, and `text` and `answer` would be the first one's.
        left_out = ("text", "texts", "answer")
    return [name for name in (*CARRIED, *ITEM_AND_CHUNK_FIELDS) if name not in left_out]
