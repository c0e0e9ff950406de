"""Works out which fields a job will give the next, and refuses a job that uses any other."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from batchgen import jsontext
from batchgen.errors import UnreadableFileError, UsageError, suggest
from batchgen.render.cells import CHUNK_FIELDS
from batchgen.render.condition import takes_failed
from batchgen.render.renderer import Renderer, carried_by
from batchgen.requests import answer_schema
from batchgen.sources.job_results import open_output
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.sources.result_fields import Inherited
from batchgen.spec.job import Job
from batchgen.state import parts
from batchgen.state.documents import Origin
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA
from batchgen.storage.files import open_file
from batchgen.survey.survey import Survey

# The fields of an object, each with its own tree. With None, anything may be there.
FieldTree = dict[str, "FieldTree"] | None

# How many records to look at. A field that the first few lack may be in later ones.
SCAN_SIZES = (100, 200_000)
_MAX_FILES = 200
_MAX_NAMES_SHOWN = 40
_READ_BLOCK_BYTES = 1 << 20
_ITEMS = "[]"  # in the tree of a list, this key holds the tree of its items
_WRITTEN = ("text", "texts", "reasoning", "finish_reason")
_ANSWER_COLUMNS = {
    "chat": _WRITTEN,
    "completion": _WRITTEN,
    "embedding": ("embedding",),
    "score": ("score",),
    "likelihood": ("score",),
    "classify": ("text", "texts", "score", "probabilities"),
    "transcription": ("text", "texts"),
}
# A record with one of these may ask for another task, or bring a schema of its own.
_REQUEST_FIELDS = {"body", "params", "modelInput", "request"}


class FieldNotProduced(UsageError):
    """A job uses a field that the job before it does not give."""


def produced(settings: dict[str, Any], kept: FieldTree, is_open: bool) -> dict[str, FieldTree]:
    """Returns the tree of a job's rows.

    `is_open` says that its records choose their own requests, so any kind of answer may come.
    """
    unfilled: set[str] = set()  # the columns that only other tasks fill
    task_columns = _ANSWER_COLUMNS[settings.get("request.task", "chat")]
    if not is_open:
        unfilled = unfilled.union(*_ANSWER_COLUMNS.values()).difference(task_columns)
        if settings.get("request.probabilities"):
            unfilled -= {"score", "probabilities"}
    tree: dict[str, FieldTree] = {
        name: None for name in RESULT_SCHEMA.names if name not in unfilled
    }
    tree["input"] = dict(Inherited(kept)) if kept else kept

    schema = answer_schema.schema_in_settings(settings)
    may_return_anything = is_open or "request.program" in settings
    if may_return_anything or schema is not None:
        answer = None if may_return_anything else _tree_of_schema(schema)
        tree["answer"] = answer
        tree["answers"] = {_ITEMS: answer}
    return tree


def first_step(survey: Survey, count: int) -> tuple[dict[str, FieldTree], bool]:
    """Returns `produced`'s `kept` and `is_open` for a job that reads ordinary files."""
    has_template = survey.job.request.makes_requests
    kept: dict[str, FieldTree] = {}
    is_open = False
    stride = max(1, len(survey.files) // _MAX_FILES)
    files = survey.files[::stride]
    for file in files:
        with suppress(UnreadableFileError):  # its reader reports that
            for record in itertools.islice(survey.selected(file), count // len(files) + 1):
                kept |= dict.fromkeys(jsontext.parse(record.rendered.input))
                is_open = is_open or _brings_requests(has_template, record.raw.fields)
    return kept, is_open


def later_step(survey: Survey, given: dict[str, FieldTree], earlier: str) -> dict[str, FieldTree]:
    """Returns what a job keeps of the `given` fields. Raises FieldNotProduced for any other.

    `earlier` names the job that gives them, for the message.
    """
    job = survey.job
    spec = job.input
    renderer = survey.renderer
    fields = dict(given)

    def require(key: str, path: tuple[str, ...]) -> FieldTree:
        """Returns the tree at `path`, which the job key `key` uses."""
        tree: FieldTree = fields
        for depth, name in enumerate(path):
            if tree is None:
                break
            if name not in tree:
                raise _not_produced(key, path[: depth + 1], tree, fields, earlier)
            tree = tree[name]
        return tree

    if renderer.where:
        for path in sorted(renderer.where.paths):
            require("input.where", path)
    if spec.each:
        list_tree = require("input.each", tuple(spec.each.split(".")))
        if list_tree is not None and _ITEMS not in list_tree:
            raise FieldNotProduced(
                f"input.each needs a list, and `{spec.each}` of {earlier} is none."
            )
        fields["item"] = None if list_tree is None else list_tree[_ITEMS]
        fields["item_index"] = None
    if spec.chunk:
        require("input.chunk.field", tuple(spec.chunk.field.split(".")))
        fields |= dict.fromkeys(CHUNK_FIELDS)
    for key, path in _used_paths(job, renderer):
        require(key, path)
    if not (job.request.makes_requests or spec.splits_records or renderer.prompts.audio_field):
        raise FieldNotProduced(
            f"The rows of {earlier} hold no prompt. Add a template, such as "
            'request.prompt: "{{ text }}".'
        )
    kept_names = spec.keep or [name for name in carried_by(job) if name != spec.each]
    return {name: fields[name] for name in kept_names if name in fields}


def kept_in(output: Output, count: int) -> tuple[dict[str, FieldTree], bool]:
    """Returns what `first_step` does, but from the results that a job has already."""
    settings = output.require_job().settings
    kept: dict[str, FieldTree] = {}
    for text in itertools.islice(_input_column(output), count):
        kept = merged(kept, _kept_tree(jsontext.parse(text)))
    has_template = any(f"request.{key}" in settings for key in ("prompt", "messages", "program"))
    # `input.keep` may have left out the very fields that show a record to be a request.
    may_hide_requests = "input.keep" in settings and not has_template
    return kept, may_hide_requests or _brings_requests(has_template, kept)


def check_against_input(survey: Survey) -> None:
    """Checks a job whose input is all the results of other jobs. Any other job passes."""
    job = survey.job
    files = survey.files
    origins = [file.origin for file in files if file.origin]
    if not files or len(origins) < len(files):
        return
    _check_not_all_cut(job, origins)

    roots = {file.url.rpartition("/results/")[0] for file in files}
    outputs = [open_output(root, job.input) for root in sorted(roots)]
    for count in SCAN_SIZES:
        trees = []
        for output in outputs:
            settings = output.require_job().settings
            kept, is_open = kept_in(output, count)
            trees.append(produced(settings, kept, is_open))
        try:
            later_step(survey, merged(*trees), "the earlier job")
            return
        except FieldNotProduced:
            if count == SCAN_SIZES[-1]:
                raise


def _check_not_all_cut(job: Job, origins: list[Origin]) -> None:
    cut = sum(origin.left_out for origin in origins)
    ok = sum(origin.ok for origin in origins)
    if not cut or cut != ok:
        return
    if takes_failed(job.input) and any(origin.not_ok for origin in origins):
        return
    raise UsageError(
        f"All {cut:,} answers of the earlier job were cut short, so nothing is left to run.\n"
        "Retry that job with --truncated and a larger max_tokens, or set input.allow_cut: true."
    )


def merged(*trees: dict[str, FieldTree]) -> dict[str, FieldTree]:
    """Returns the tree of rows that may be of any of these."""
    union: dict[str, FieldTree] = {}
    for tree in trees:
        for name, inner in tree.items():
            known = union.get(name, {})
            union[name] = None if known is None or inner is None else merged(known, inner)
    return union


def _used_paths(job: Job, renderer: Renderer) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each path that is used after selection, with the job key that uses it."""
    for template in renderer.prompts.templates:
        for path in sorted(template.paths):
            yield template.key, path
    for name in job.input.keep or ():
        yield "input.keep", (name,)
    if job.input.id_column:
        yield "input.id_column", (job.input.id_column,)
    if job.request.image_field:
        yield "request.image_field", tuple(job.request.image_field.split("."))
    if renderer.prompts.audio_field:
        yield "request.audio_field", tuple(renderer.prompts.audio_field.split("."))


def _not_produced(
    key: str,
    path: tuple[str, ...],
    siblings: dict[str, FieldTree],
    fields: dict[str, FieldTree],
    earlier: str,
) -> FieldNotProduced:
    """The last name of `path` is not among `siblings`. `fields` is the tree of a whole row."""
    *parent, name = path
    owners = [owner for owner in ("input", "answer") if name in (fields.get(owner) or ())]
    if owners and not parent:
        hint = f" Did you mean `{owners[0]}.{name}`?"
    elif path == ("answer",):
        hint = " Only a job with request.json_schema has one; `text` is the answer as text."
    else:
        hint = suggest(name, siblings)
    lead = f"`{'.'.join(parent)}` has" if parent else "Its rows have"
    names = [sibling[:60] for sibling in siblings if sibling != _ITEMS]
    shown = ", ".join(names[:_MAX_NAMES_SHOWN]) or "nothing"
    return FieldNotProduced(
        f"{key} uses `{'.'.join(path)}`, which {earlier} does not produce.{hint}\n{lead}: {shown}."
    )


def _brings_requests(has_template: bool, fields: dict[str, Any]) -> bool:
    if has_template:
        return "params" in fields
    return not _REQUEST_FIELDS.isdisjoint(fields)


def _tree_of_schema(schema: Any) -> FieldTree:
    if not isinstance(schema, dict) or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return None
    if schema.get("type") == "array":
        return {_ITEMS: _tree_of_schema(schema.get("items"))}
    allows_other_fields = schema.get("additionalProperties") or schema.get("patternProperties")
    properties = schema.get("properties")
    if allows_other_fields or not properties:
        return None
    return {name: _tree_of_schema(inner) for name, inner in properties.items()}


def _kept_tree(kept: dict[str, Any]) -> dict[str, FieldTree]:
    tree: dict[str, FieldTree] = dict.fromkeys(kept)
    earlier = kept.get("input")
    if isinstance(earlier, dict):
        tree["input"] = _kept_tree(earlier)
    return tree


def _input_column(output: Output) -> Iterator[str]:
    """Yields the kept fields of each of a job's rows, as JSON."""
    for entry in parts.list_parts(output).values():
        part = ParquetBatches(open_file(output.storage, entry.url, entry.size, _READ_BLOCK_BYTES))
        for group in range(part.metadata.num_row_groups):
            for batch in part.read(group, ["input"]):
                yield from batch["input"].to_pylist()
