"""Checks the first records for mistakes that would spoil every one."""

import itertools
from dataclasses import dataclass, field

from batchgen.errors import UnreadableFileError, UsageError, listed, suggest
from batchgen.jsontext import JsonObject
from batchgen.programs.link import check_program
from batchgen.records import InvalidRecord
from batchgen.render.chunking import tokenizer_of
from batchgen.render.field_values import NotAList, value_at
from batchgen.render.sandbox import MissingField
from batchgen.render.template import WHOLE_RECORD
from batchgen.render.template_limits import Runaway
from batchgen.sources.job_results import open_output, output_named_by
from batchgen.spec.job import InputSpec, Job
from batchgen.spec.paths import HUB
from batchgen.survey import request_mistakes
from batchgen.survey.chain_fields import check_against_input
from batchgen.survey.record import SurveyedRecord
from batchgen.survey.sampling import first_records
from batchgen.survey.survey import Survey

_MAX_RECORDS = 200_000
_MAX_FILES = 200
_MAX_FIELDS = 10_000
_MAX_RUNAWAYS = 20
_MAX_NAMES_SHOWN = 40


@dataclass
class _Scan:
    """Holds what the selected records have shown so far."""

    saw_all_files: bool
    records: int = 0
    seen: dict[str, None] = field(default_factory=dict)  # the fields, in order
    unreadable: list[str] = field(default_factory=list)
    renders: bool = False  # some record has all that the templates need
    # These three are counted only until then.
    missing: set[str] = field(default_factory=set)
    not_lists: int = 0
    runaways: int = 0


def check_fields(survey: Survey) -> None:
    """Reads until it has seen every field that the job needs, which is usually one record."""
    job = survey.job
    has_where = survey.renderer.where is not None
    request_mistakes.check_settings(job)
    check_program(job)
    request_mistakes.check_braces(survey)
    check_against_input(survey)
    may_be_empty = _follows_jobs(survey)
    if has_where:
        _check_where(survey, may_be_empty)
    if job.input.chunk:
        tokenizer_of(job)
    samples_by_fraction = job.input.sample and job.input.sample.fraction
    if samples_by_fraction and not may_be_empty and not first_records(survey, 1):
        raise UsageError("input.sample draws no record. Raise its fraction, or give it a count.")
    named = _named_fields(job.input) | _fields_of_cheap_text(survey)
    scan = _scan(survey, named)
    if not scan.records and (scan.unreadable or not may_be_empty):
        _refuse_empty(job, scan)
    if not scan.renders:
        _refuse_unrendered(survey, scan)
    for name, key in named.items():
        if scan.seen and name not in scan.seen:
            raise _absent_field(key, name, scan)


def _follows_jobs(survey: Survey) -> bool:
    """Tells whether all the input is other jobs' results, so that it may rightly be empty."""
    if survey.files:
        return all(file.origin for file in survey.files)
    spec = survey.job.input
    paths = [output_named_by(path) for path in spec.path]  # of jobs that have no results
    return all(not path.startswith(HUB) and open_output(path, spec).read_job() for path in paths)


def _check_where(survey: Survey, may_be_empty: bool) -> None:
    """Reads until a record is kept and each field is seen, through all the input if need be."""
    where = survey.renderer.where
    assert where
    seen: dict[str, None] = {}
    records = 0
    errors = 0
    first_error = None
    is_kept = False
    for file in survey.files:
        for record in survey.records(file):
            records += 1
            fields = record.fields
            _add_names(seen, fields)
            if not is_kept and not record.raw.problem:
                try:
                    is_kept = where.holds(fields)
                except InvalidRecord as error:
                    errors += 1
                    first_error = first_error or error
            if is_kept and (where.fields <= seen.keys() or records > _MAX_RECORDS):
                return
    if not records:
        return
    if absent := sorted(where.fields - seen.keys()):
        raise UsageError(
            f"input.where uses the field `{absent[0]}`, which none of the {records:,} records has."
            f"{suggest(absent[0], seen)}\nTheir fields are: {_names(seen)}. Put text in quotes."
        )
    always_fails = errors == records
    if not is_kept and (always_fails or not may_be_empty):
        raise UsageError(
            f"input.where keeps none of the {records:,} records. {first_error or 'Check it.'}"
        )


def _named_fields(spec: InputSpec) -> dict[str, str]:
    """Returns the fields that `input` names, each with its key."""
    named = dict.fromkeys(spec.keep or (), "input.keep")
    if spec.each:
        named[spec.each] = "input.each"
    if spec.chunk:
        named[spec.chunk.field] = "input.chunk.field"
    if spec.id_column:
        named[spec.id_column] = "input.id_column"
    return named


def _fields_of_cheap_text(survey: Survey) -> dict[str, str]:
    """A record for which `cascade.text` fails is not invalid, so nothing else would show a slip."""
    template = survey.renderer.prompts.cheap_template
    if template is None:
        return {}
    return dict.fromkeys(template.fields - {WHOLE_RECORD}, template.key)


def _scan(survey: Survey, named: dict[str, str]) -> _Scan:
    """Stops once a record has rendered and the `named` fields are seen."""
    stride = max(1, len(survey.files) // _MAX_FILES)
    files = survey.files[::stride]
    scan = _Scan(saw_all_files=len(files) == len(survey.files))
    for file in files:
        try:
            for record in itertools.islice(survey.selected(file), _MAX_RECORDS // len(files)):
                scan.records += 1
                if record.raw.problem:
                    continue
                fields = record.fields
                _add_names(scan.seen, fields)
                for name in named:  # which may lead into an object, as `order.items` does
                    if value_at(fields, name) is not None:
                        scan.seen[name] = None
                if not (scan.renders or record.where_error):
                    _count_rendering(scan, record)
                if scan.renders and named.keys() <= scan.seen.keys():
                    return scan
        except UnreadableFileError as error:
            scan.unreadable.append(f"{file.url}: {error}.")
    return scan


def _count_rendering(scan: _Scan, record: SurveyedRecord) -> None:
    error = record.error
    if isinstance(error, NotAList):
        scan.not_lists += 1
    elif isinstance(error, MissingField):
        scan.missing.add(error.name)
    elif isinstance(error, Runaway):
        scan.runaways += 1
        if scan.runaways == _MAX_RUNAWAYS:
            raise UsageError(
                f"request.prompt runs away on each of the first {scan.runaways} records. {error}\n"
                "Simplify the template."
            )
    else:  # any other error is the record's own
        scan.renders = True


def _refuse_empty(job: Job, scan: _Scan) -> None:
    if not scan.saw_all_files:
        return
    if scan.unreadable:
        raise UnreadableFileError(f"No record could be read:\n{listed(scan.unreadable)}")
    if job.input.each:
        raise UsageError(f"input.each makes no record: no `{job.input.each}` has an item.")
    raise UsageError(f"There are no records in {', '.join(job.input.path)}. Check input.path.")


def _refuse_unrendered(survey: Survey, scan: _Scan) -> None:
    """Raises if the job is the reason that no record rendered."""
    job = survey.job
    if scan.not_lists:
        raise UsageError(
            f"input.each needs a list, and `{job.input.each}` is none in the {scan.records:,} "
            "records looked at. In a CSV cell, write it as JSON."
        )
    split_fields = [job.input.each, job.input.chunk.field if job.input.chunk else None]
    if any(name and name not in scan.seen for name in split_fields):
        return  # that is the cause, and the caller names it
    # A batch line that lacks, say, `body.messages` is itself at fault.
    absent = [name for name in scan.missing - scan.seen.keys() if not name.startswith("body.")]
    if not absent:
        return
    first = min(absent)
    if first == "prompt" and not job.request.makes_requests:
        raise UsageError(
            "The records have no `prompt`, `messages` or `body`. Their fields are: "
            f'{_names(scan.seen)}.\nAdd a template, such as request.prompt: "{{{{ field }}}}".'
        )
    if scan.seen:
        raise _absent_field(_key_that_uses(survey, first), first, scan)


def _key_that_uses(survey: Survey, name: str) -> str:
    """Returns the key of `request` that asks for this field."""
    prompts = survey.renderer.prompts
    if name == prompts.audio_field:
        return "request.audio_field"
    if name == survey.job.request.image_field:
        return "request.image_field"
    for template in reversed(prompts.templates):
        if name in template.fields:
            return template.key
    return "request.prompt"


def _absent_field(key: str, name: str, scan: _Scan) -> UsageError:
    return UsageError(
        f"{key} uses the field `{name}`, which none of the {scan.records:,} records looked at "
        f"has.{suggest(name, scan.seen)}\nTheir fields are: {_names(scan.seen)}."
    )


def _add_names(seen: dict[str, None], fields: JsonObject) -> None:
    room = max(0, _MAX_FIELDS - len(seen))
    seen.update(dict.fromkeys(itertools.islice(fields, room)))


def _names(fields: dict[str, None]) -> str:
    shown = ", ".join(name[:60] for name in itertools.islice(fields, _MAX_NAMES_SHOWN))
    if len(fields) > _MAX_NAMES_SHOWN:
        shown += ", ..."
    return shown
