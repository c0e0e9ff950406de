"""Works out which fields a job will give the next, and refuses a job that uses any other."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from batchgen import jsontext
from batchgen.errors import UnreadableFileError, UsageError, suggest
from batchgen.render.cells import MADE_FIELDS
from batchgen.render.condition import takes_failed
from batchgen.render.renderer import Renderer, carried_by
from batchgen.requests import answer_schema
from batchgen.sources.job_results import open_output
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.sources.result_fields import Inherited
from batchgen.spec.job import Job
from batchgen.state import parts
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA
from batchgen.storage.files import open_file
from batchgen.survey.survey import Survey

# The fields of an object, each with its own tree. With None, anything may be there.
FieldTree = dict[str, "FieldTree"] | None

# A field that the first few records lack may be in later ones.
SCAN_SIZES = (100, 200_000)
_MAX_FILES = 200
_ITEMS = "[]"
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
_OWN_REQUESTS = {"body", "params", "modelInput", "request"}


class NotProduced(UsageError):
    """A job uses a field that the job before it does not give."""


def produced(settings: dict[str, Any], kept: FieldTree, is_open: bool) -> dict[str, FieldTree]:
    """Returns the tree of a job's rows. With `is_open`, its records choose their own requests."""
    answers = set(itertools.chain(*_ANSWER_COLUMNS.values()))
    own = set(_ANSWER_COLUMNS[settings.get("request.task", "chat")])
    own |= {"score", "probabilities"} if settings.get("request.probabilities") else set()
    names = [n for n in RESULT_SCHEMA.names if is_open or n in own or n not in answers]
    tree: dict[str, FieldTree] = dict.fromkeys(names)
    tree["input"] = kept and dict(Inherited(kept))
    is_open = is_open or "request.program" in settings  # which may return anything
    if (schema := answer_schema.schema_in_settings(settings)) is not None or is_open:
        tree["answer"] = answer = None if is_open else _tree_of_schema(schema)
        tree["answers"] = {_ITEMS: answer}
    return tree


def first_step(survey: Survey, count: int) -> tuple[dict[str, FieldTree], bool]:
    """Returns what a job keeps of the records of ordinary files, and whether they are requests."""
    has_template = survey.job.request.makes_requests
    kept: dict[str, FieldTree] = {}
    is_open = False
    files = survey.files[:: max(1, len(survey.files) // _MAX_FILES)]
    for file in files:
        with suppress(UnreadableFileError):  # its reader reports that
            for record in itertools.islice(survey.selected(file), count // len(files) + 1):
                kept |= dict.fromkeys(jsontext.parse(record.rendered.input))
                is_open = is_open or _brings_requests(has_template, record.raw.fields)
    return kept, is_open


def later_step(survey: Survey, given: dict[str, FieldTree], earlier: str) -> dict[str, FieldTree]:
    """Raises NotProduced unless the job can do with these fields. Returns what it keeps of them."""
    job = survey.job
    spec = job.input
    renderer = survey.renderer

    def require(fields: dict[str, FieldTree], key: str, path: tuple[str, ...]) -> FieldTree:
        tree: FieldTree = fields
        for depth, name in enumerate(path):
            if tree is None:
                break
            if name not in tree:
                raise _not_produced(key, path[: depth + 1], tree, fields, earlier)
            tree = tree[name]
        return tree

    fields = dict(given)
    for path in sorted(renderer.where.paths) if renderer.where else ():
        require(fields, "input.where", path)
    if spec.each:
        listed = require(fields, "input.each", tuple(spec.each.split(".")))
        if listed is not None and _ITEMS not in listed:
            raise NotProduced(f"input.each needs a list, and `{spec.each}` of {earlier} is none.")
        fields |= {"item": listed and listed[_ITEMS], "item_index": None}
    if spec.chunk:
        require(fields, "input.chunk.field", tuple(spec.chunk.field.split(".")))
        fields |= dict.fromkeys(MADE_FIELDS[2:])
    for key, path in _used(job, renderer):
        require(fields, key, path)
    if not (job.request.makes_requests or spec.splits_records or renderer.prompts.audio_field):
        raise NotProduced(
            f"The rows of {earlier} hold no prompt. Add a template, such as "
            'request.prompt: "{{ text }}".'
        )
    kept = {name: fields[name] for name in spec.keep or carried_by(job) if name in fields}
    return {name: kept[name] for name in kept if spec.keep or name != spec.each}


def kept_in(output: Output, count: int) -> tuple[dict[str, FieldTree], bool]:
    """Does what `first_step` does, for a job that has results."""
    settings, kept = output.require_job().settings, dict[str, FieldTree]()
    texts = (
        text
        for entry in parts.list_parts(output).values()
        for text in _inputs(open_file(output.storage, entry.url, entry.size, 1 << 20))
    )
    for text in itertools.islice(texts, count):
        kept = merged(kept, _kept_tree(jsontext.parse(text)))
    template = any(f"request.{key}" in settings for key in ("prompt", "messages", "program"))
    return kept, ("input.keep" in settings and not template) or _brings_requests(template, kept)


def check_against_input(survey: Survey) -> None:
    """Covers a job whose input is all the results of others."""
    job = survey.job
    files = survey.files
    if not (files and all(file.origin for file in files)):
        return
    origins = [file.origin for file in files if file.origin]
    cut, ok = sum(one.left_out for one in origins), sum(one.ok for one in origins)
    if cut and cut == ok and not (takes_failed(job.input) and any(one.not_ok for one in origins)):
        raise UsageError(
            f"All {cut:,} answers of the earlier job were cut short, so nothing is left to run.\n"
            "Retry that job with --truncated and a larger max_tokens, or set input.allow_cut: true."
        )
    roots = {file.url.rpartition("/results/")[0] for file in files}
    outputs = [open_output(root, job.input) for root in sorted(roots)]
    for count in SCAN_SIZES:
        trees = (produced(one.require_job().settings, *kept_in(one, count)) for one in outputs)
        try:
            later_step(survey, merged(*trees), "the earlier job")
            return
        except NotProduced:
            if count == SCAN_SIZES[-1]:
                raise


def merged(*trees: dict[str, FieldTree]) -> dict[str, FieldTree]:
    """Returns the tree of rows that may be of any of these."""
    found: dict[str, FieldTree] = {}
    for name, inner in itertools.chain.from_iterable(tree.items() for tree in trees):
        known = found.get(name, {})
        found[name] = None if known is None or inner is None else merged(known, inner)
    return found


def _used(job: Job, renderer: Renderer) -> Iterator[tuple[str, tuple[str, ...]]]:
    for template in renderer.prompts.templates:
        yield from ((template.key, path) for path in sorted(template.paths))
    yield from (("input.keep", (name,)) for name in job.input.keep or ())
    if job.input.id_column:
        yield "input.id_column", (job.input.id_column,)
    media = {"image_field": job.request.image_field, "audio_field": renderer.prompts.audio_field}
    yield from ((f"request.{key}", tuple(name.split("."))) for key, name in media.items() if name)


def _not_produced(
    key: str,
    path: tuple[str, ...],
    there: dict[str, FieldTree],
    fields: dict[str, FieldTree],
    earlier: str,
) -> NotProduced:
    *before, name = path
    homes = (home for home in ("input", "answer") if name in (fields.get(home) or ()))
    hint = suggest(name, there)
    if not before and (home := next(homes, None)):
        hint = f" Did you mean `{home}.{name}`?"
    elif path == ("answer",):
        hint = " Only a job with request.json_schema has one; `text` is the answer as text."
    owner = f"`{'.'.join(before)}` has" if before else "Its rows have"
    names = ", ".join(itertools.islice((n[:60] for n in there if n != _ITEMS), 40)) or "nothing"
    return NotProduced(
        f"{key} uses `{'.'.join(path)}`, which {earlier} does not produce.{hint}\n{owner}: {names}."
    )


def _brings_requests(template: bool, fields: dict[str, Any]) -> bool:
    return "params" in fields if template else not _OWN_REQUESTS.isdisjoint(fields)


def _tree_of_schema(schema: Any) -> FieldTree:
    if not isinstance(schema, dict) or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return None
    if schema.get("type") == "array":
        return {_ITEMS: _tree_of_schema(schema.get("items"))}
    is_open = schema.get("additionalProperties") or schema.get("patternProperties")
    if is_open or not (properties := schema.get("properties")):
        return None
    return {name: _tree_of_schema(inner) for name, inner in properties.items()}


def _kept_tree(kept: dict[str, Any]) -> dict[str, FieldTree]:
    earlier = kept.get("input")
    inner = {"input": _kept_tree(earlier)} if isinstance(earlier, dict) else {}
    return dict.fromkeys(kept) | inner


def _inputs(stream: Any) -> Iterator[str]:
    part = ParquetBatches(stream)
    for group in range(part.metadata.num_row_groups):
        for batch in part.read(group, ["input"]):
            yield from batch["input"].to_pylist()
