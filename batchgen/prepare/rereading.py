"""Tells whether other reading settings make other records of a file that has been read."""

import itertools

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import explaining_damage, read_records, source_for
from batchgen.sources.text_files import TextFormat
from batchgen.sources.xlsx_files import Xlsx
from batchgen.spec.job import InputSpec, Job
from batchgen.state.documents import Cursor, InputFile


def changed_settings(then: InputSpec, now: InputSpec) -> list[str]:
    before = _reading_settings(then)
    after = _reading_settings(now)
    return [key for key in after if before[key] != after[key]]


def _reading_settings(spec: InputSpec) -> dict[str, object]:
    csv = {f"input.csv.{key}": value for key, value in spec.csv}
    return {
        "input.format": spec.format,
        **csv,
        "input.allow_scanned_pages": spec.allow_scanned_pages,
    }


def reads_alike(job: Job, file: InputFile, then: InputSpec) -> bool:
    """Reads a text file both ways, as far as the two agree."""
    if not changed_settings(then, job.input):
        return True
    renderer = Renderer(job)
    old, new = (OpenFile(file, spec, renderer) for spec in (then, job.input))
    try:
        with explaining_damage():
            sources = source_for(old), source_for(new)
        is_csv_alike = then.csv == job.input.csv or not _is_text(sources[0], job)
        takes_same_scans = then.allow_scanned_pages == job.input.allow_scanned_pages
        if type(sources[0]) is type(sources[1]) and is_csv_alike and takes_same_scans:
            return True
        pairs = itertools.zip_longest(read_records(old, Cursor()), read_records(new, Cursor()))
        return all(a and b and (a.fields, a.problem) == (b.fields, b.problem) for a, b in pairs)
    except DoubtfulFileError as doubt:
        # It has records all the same, so it was read by the likely setting.
        csv = then.csv.model_dump()
        taken = {key: value for key, value in doubt.likely.items() if csv[key] is None}
        return bool(taken) and reads_alike(job, file, then.read_as(then.format, csv | taken))
    except UnreadableFileError:
        return False


def _is_text(source: object, job: Job) -> bool:
    return isinstance(source, TextFormat | Xlsx) or job.input.format == "document"
