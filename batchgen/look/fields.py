"""Looks at the first records, for mistakes that would spoil every one."""

import itertools
from collections.abc import Iterator

from batchgen.errors import UnreadableFileError, UsageError, listed, suggest
from batchgen.look.chain_fields import check_against_input
from batchgen.programs.link import check_program
from batchgen.records import InvalidRecord, Record
from batchgen.render import slips
from batchgen.render.chunking import tokenizer_of
from batchgen.render.condition import Condition
from batchgen.render.prompts import NotAList, reach
from batchgen.render.renderer import Renderer
from batchgen.render.sandbox import MissingField
from batchgen.render.selection import selected, with_fraction
from batchgen.render.template_limits import Runaway
from batchgen.sources.base import RawRecord
from batchgen.sources.job_results import open_output, output_named_by
from batchgen.sources.look import Look
from batchgen.sources.names import normal
from batchgen.sources.streams import HEAD_BYTES
from batchgen.spec.job import Job
from batchgen.spec.paths import HUB
from batchgen.state.documents import InputFile
from batchgen.storage.base import in_parallel

_MOST_RECORDS = 200_000
_MOST_FILES = 200
_NOTED_FILES, _NOTED_RECORDS, _NOTED_AT_ONCE = 16, 50, 4
_MOST_RUNAWAYS = 20
_NAMED_RECORDS, _NAMED_BYTES = 1000, 1 << 20


def first_records(job: Job, files: list[InputFile], count: int) -> list[Record]:
    renderer, look = Renderer(job), Look(job.input, files)
    found = itertools.islice(_scan(job, renderer, look, count, []), count)
    return [renderer.render(raw, source, row) for raw, source, row in found]


def first_notes(job: Job, files: list[InputFile]) -> list[str]:
    """Says what is skipped, ignored or assumed at the starts of some files. `plan` reads all."""
    look = Look(job.input, files)

    def notes_on(file: InputFile) -> dict[str, str]:
        renderer = Renderer(job)
        for raw in look.start(file, renderer, _NOTED_RECORDS, HEAD_BYTES):
            renderer.render(raw, file.url, 0)
        return renderer.notes

    found = in_parallel(notes_on, look.spread(_NOTED_FILES), _NOTED_AT_ONCE)
    return list({kind: text for notes in reversed(found) for kind, text in notes.items()}.values())


def check_fields(job: Job, files: list[InputFile]) -> None:
    """Reads until it has seen every field that the job needs, which is usually one record."""
    renderer, look = Renderer(job), Look(job.input, files)
    slips.check_settings(job)
    check_program(job)
    if braces := slips.braces_in(job):
        slips.check_braces(braces, _spellings(renderer, look))
    check_against_input(job, files)
    may_be_empty = _follows_jobs(job, files)
    if renderer.where:
        _check_where(renderer, renderer.where, look, may_be_empty)
    named = dict.fromkeys(job.input.keep or (), "input.keep")
    if job.input.each:
        named[job.input.each] = "input.each"
    if job.input.chunk:
        tokenizer_of(job)
        named[job.input.chunk.field] = "input.chunk.field"
    is_drawn = job.input.sample and job.input.sample.fraction
    if is_drawn and not may_be_empty and not first_records(job, look, 1):
        raise UsageError("input.sample draws no record. Raise its fraction, or give it a count.")
    job = with_fraction(job, 1)
    if job.input.id_column:
        named[job.input.id_column] = "input.id_column"
    seen: dict[str, None] = {}
    missing: set[str] = set()
    unreadable: list[str] = []
    renders = False
    spread = look.only(files[:: max(1, len(files) // _MOST_FILES)])
    records = runaways = not_lists = 0
    for raw, source, _ in _scan(
        job, renderer, spread, _MOST_RECORDS // len(spread or [0]), unreadable
    ):
        records += 1
        if raw.problem:
            continue
        fields = renderer.fields(raw, source)
        seen.update(dict.fromkeys(itertools.islice(fields, max(0, 10_000 - len(seen)))))
        seen.update({name: None for name in named if reach(fields, name) is not None})
        try:
            renderer.request(fields, source, raw.is_result)
            renders = True
        except NotAList:
            not_lists += 1
        except MissingField as error:
            missing.add(error.name)
        except Runaway as error:
            if (runaways := runaways + 1) == _MOST_RUNAWAYS and not renders:
                raise UsageError(
                    f"request.prompt runs away on each of the first {runaways} records. {error}\n"
                    "Simplify the template."
                ) from None
        except InvalidRecord:
            renders = True
        if renders and named.keys() <= seen.keys():
            return
    if not records and (unreadable or not may_be_empty):
        _refuse_empty(job, unreadable, len(spread) == len(files))
    if not_lists and not renders:
        raise UsageError(
            f"input.each needs a list, and `{job.input.each}` is none in the {records:,} records "
            "looked at. In a CSV cell, write it as JSON."
        )
    absent = sorted(name for name in missing - seen.keys() if not name.startswith("body."))
    wholes = filter(None, [job.input.each, job.input.chunk.field if job.input.chunk else None])
    lacks_whole = any(name not in seen for name in wholes)
    if absent and not renders and not lacks_whole:
        if not job.request.makes_requests and absent[0] == "prompt":
            raise UsageError(
                "The records have no `prompt`, `messages` or `body`. Their fields are: "
                f'{_names(seen)}.\nAdd a template, such as request.prompt: "{{{{ field }}}}".'
            )
        keys = {name: one.key for one in renderer.prompts.templates for name in one.fields}
        keys[job.request.image_field or ""] = "request.image_field"
        keys[renderer.prompts.audio_field or ""] = "request.audio_field"
        named = {absent[0]: keys.get(absent[0], "request.prompt")}
    for name, key in named.items():
        if seen and name not in seen:
            raise UsageError(
                f"{key} uses the field `{name}`, which none of the {records:,} records looked at "
                f"has.{suggest(name, seen)}\nTheir fields are: {_names(seen)}."
            )


def _follows_jobs(job: Job, files: list[InputFile]) -> bool:
    """Such a job may have nothing to do. The one before it may even have no results."""
    if files:
        return all(file.origin for file in files)
    paths = [output_named_by(path) for path in job.input.path]
    return all(not p.startswith(HUB) and open_output(p, job.input).read_job() for p in paths)


def _spellings(renderer: Renderer, look: Look) -> dict[str, str]:
    """Returns the fields at the starts of some files, as `slips.check_braces` takes them."""
    found = {name: name for name in renderer.made_fields}
    for file in look.spread(_NOTED_FILES):
        names, kept = set[str](), set[str]()
        for raw in look.start(file, renderer, _NAMED_RECORDS, _NAMED_BYTES):
            fields = {} if raw.problem else renderer.fields(raw, file.url)
            names.update(n for n in fields if not raw.is_result or fields[n] is not None)
            kept.update(fields["input"] if raw.is_result else ())
        found = {normal(name): f"input.{name}" for name in kept} | found
        found |= {normal(name): slips.spelling_of(name) for name in names}
    return found


def _check_where(renderer: Renderer, where: Condition, look: Look, may_be_empty: bool) -> None:
    """Reads until a record is kept and each field is seen, through all the input if need be."""
    seen: dict[str, None] = {}
    records, undecided, is_kept, problem = 0, 0, False, None
    for file in look:
        for raw in look.records(file, renderer):
            records += 1
            fields = renderer.fields(raw, file.url)
            seen.update(dict.fromkeys(itertools.islice(fields, max(0, 10_000 - len(seen)))))
            try:
                is_kept = is_kept or (not raw.problem and where.holds(fields))
            except InvalidRecord as error:
                undecided, problem = undecided + 1, problem or error
            if is_kept and (where.fields <= seen.keys() or records > _MOST_RECORDS):
                return
    if records and (absent := sorted(where.fields - seen.keys())):
        raise UsageError(
            f"input.where uses the field `{absent[0]}`, which none of the {records:,} records has."
            f"{suggest(absent[0], seen)}\nTheir fields are: {_names(seen)}. Put text in quotes."
        )
    if records and not is_kept and not (may_be_empty and undecided < records):
        raise UsageError(
            f"input.where keeps none of the {records:,} records. {problem or 'Check it.'}"
        )


def _refuse_empty(job: Job, unreadable: list[str], saw_all: bool) -> None:
    if unreadable and saw_all:
        raise UnreadableFileError(f"No record could be read:\n{listed(unreadable)}")
    if saw_all and job.input.each:
        raise UsageError(f"input.each makes no record: no `{job.input.each}` has an item.")
    if saw_all:
        raise UsageError(f"There are no records in {', '.join(job.input.path)}. Check input.path.")


def _scan(
    job: Job, renderer: Renderer, look: Look, per_file: int, unreadable: list[str]
) -> Iterator[tuple[RawRecord, str, int]]:
    for file in look:
        try:
            for row, raw in itertools.islice(selected(job, renderer, file, look), per_file):
                yield raw, file.url, row
        except UnreadableFileError as error:
            unreadable.append(f"{file.url}: {error}.")


def _names(fields: dict[str, None]) -> str:
    shown = ", ".join(name[:60] for name in itertools.islice(fields, 40))
    return shown + (", ..." if len(fields) > 40 else "")
