"""Tells whether a file that has been read gives the same records under new reading settings."""

import itertools

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import explaining_damage, read_records, source_for
from batchgen.sources.text_files import TextFormat
from batchgen.sources.xlsx_files import Xlsx
from batchgen.spec.job import InputSpec, Job
from batchgen.state.documents import Cursor, InputFile


def changed_settings(old_spec: InputSpec, new_spec: InputSpec) -> list[str]:
    """Returns the keys of the reading settings that differ."""
    old = _reading_settings(old_spec)
    new = _reading_settings(new_spec)
    return [key for key in new if old[key] != new[key]]


def _reading_settings(spec: InputSpec) -> dict[str, object]:
    csv = {f"input.csv.{key}": value for key, value in spec.csv}
    return {
        "input.format": spec.format,
        **csv,
        "input.allow_scanned_pages": spec.allow_scanned_pages,
    }


def reads_alike(job: Job, file: InputFile, old_spec: InputSpec) -> bool:
    """Tells whether `job.input` makes the same records of the file as `old_spec` did."""
    new_spec = job.input
    if not changed_settings(old_spec, new_spec):
        return True
    renderer = Renderer(job)
    old_file = OpenFile(file, old_spec, renderer)
    new_file = OpenFile(file, new_spec, renderer)
    try:
        with explaining_damage():
            old_source = source_for(old_file)
            new_source = source_for(new_file)
        has_same_source = type(old_source) is type(new_source)
        if has_same_source and not _affects_source(old_spec, new_spec, old_source):
            return True
        return _have_same_records(old_file, new_file)
    except DoubtfulFileError as doubt:
        # The job has records of the file despite the doubt, so it was read by the likely setting.
        csv = old_spec.csv.model_dump()
        guessed = {key: value for key, value in doubt.likely.items() if csv[key] is None}
        if not guessed:
            return False
        return reads_alike(job, file, old_spec.read_as(old_spec.format, csv | guessed))
    except UnreadableFileError:
        return False


def _affects_source(old_spec: InputSpec, new_spec: InputSpec, source: object) -> bool:
    """Tells whether a setting has changed that this source may go by."""
    if old_spec.allow_scanned_pages != new_spec.allow_scanned_pages:
        return True
    uses_csv_settings = isinstance(source, TextFormat | Xlsx) or new_spec.format == "document"
    return uses_csv_settings and old_spec.csv != new_spec.csv


def _have_same_records(old_file: OpenFile, new_file: OpenFile) -> bool:
    """Reads both, up to the first difference."""
    old_records = read_records(old_file, Cursor())
    new_records = read_records(new_file, Cursor())
    for old, new in itertools.zip_longest(old_records, new_records):
        if old is None or new is None:
            return False
        if old.fields != new.fields or old.problem != new.problem:
            return False
    return True
