"""Keeps a file's rows from being dropped while what replaces them is only partly there."""

from typing import NamedTuple

from batchgen.errors import AccessDeniedError, UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import read_records, source_for
from batchgen.sources.text_files import TextFormat
from batchgen.spec.job import InputSpec, Job
from batchgen.state.documents import Cursor, InputFile
from batchgen.state.ledger import Ledger
from batchgen.state.upgrade import listed_url
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import storage_for

# Larger files are read one at a time in the calling thread, which a signal can interrupt.
_SMALL_FILE_BYTES = 1 << 20
_MAX_NEWLINE_BYTES = 4  # in UTF-32


class HeldBack(NamedTuple):
    urls: set[str]  # files that are neither dropped nor added yet
    unfit: dict[str, str]  # the files at fault, each with the cause


def hold_back(dropped: list[str], ledger: Ledger, listing: list[InputFile], job: Job) -> HeldBack:
    """Reads to its end whatever would replace the rows of the `dropped` files."""
    if not dropped:
        return HeldBack(set(), {})
    listed_files = {file.url: file for file in listing}
    states = list(ledger.files())
    # An earlier job's parts are written whole, and may rightly lose all their rows.
    with_rows = {state.file.url for state in states if state.windows and not state.file.origin}
    at_risk = [listed_url(url) for url in dropped if url in with_rows]
    absent = [url for url in at_risk if url not in listed_files]
    present = [listed_files[url] for url in at_risk if url in listed_files]
    changed = [file for file in present if not file.view]  # a table's files are written whole too

    causes = _unfit_files(job, changed, needs_records=True)
    for url in _empty_among(absent, job.input):
        causes[url] = "it is empty"
    unfit = {url: causes[url] for url in ledger.with_answers(causes)}
    held = set(unfit)

    # The records of a file that is gone may have moved to the new ones.
    gone = [url for url in absent if url not in unfit]
    has_one_record_per_file = job.input.format == "document"
    if gone and not has_one_record_per_file:
        known = {listed_url(state.file.url) for state in states}
        added = [file for file in listing if file.url not in known]
        if unfit_added := _unfit_files(job, added, needs_records=False):
            unfit |= unfit_added
            held.update(gone)
            held.update(file.url for file in added)
    return HeldBack(held, unfit)


def _empty_among(urls: list[str], spec: InputSpec) -> list[str]:
    """A listing leaves out empty files, so they look as if they were gone."""

    def is_empty(url: str) -> bool:
        try:
            entry = storage_for(url, spec.storage_options).stat(url)
        except AccessDeniedError:  # the job has moved to a place with other credentials
            return False
        return entry is not None and not entry.size

    flags = in_parallel(is_empty, urls)
    return [url for url, empty in zip(urls, flags, strict=True) if empty]


def _unfit_files(job: Job, files: list[InputFile], *, needs_records: bool) -> dict[str, str]:
    """Returns what is wrong with each file that seems to be only partly there, by its URL."""
    renderer = Renderer(job)

    def problem_of(file: InputFile) -> str | None:
        return _problem(OpenFile(file, job.input, renderer), needs_records)

    small = [file for file in files if file.size <= _SMALL_FILE_BYTES]
    large = [file for file in files if file.size > _SMALL_FILE_BYTES]
    problems = in_parallel(problem_of, small)
    problems += [problem_of(file) for file in large]
    pairs = zip(small + large, problems, strict=True)
    return {file.url: problem for file, problem in pairs if problem}


def _problem(file: OpenFile, needs_records: bool) -> str | None:
    has_records = False
    last_problem = None
    try:
        for raw in read_records(file, Cursor()):
            if not raw.problem:
                has_records = True
            last_problem = raw.problem
    except UnreadableFileError as error:
        return str(error)
    entry = file.storage.stat(file.file.url)
    if entry is None or entry.content_tag != file.file.content_tag:
        return "it is still being written"
    if last_problem and _ends_inside_a_line(file):
        return "it ends in the middle of a record"
    if needs_records and not has_records:
        return last_problem.removesuffix(".") if last_problem else "it has no records"
    return None


def _ends_inside_a_line(file: OpenFile) -> bool:
    """Only plain text can be cut unnoticed. Every other format marks its own end."""
    if not isinstance(source_for(file), TextFormat):
        return False
    if file.stream is not file.stored:  # it is compressed
        return False
    size = file.file.size
    ending = file.storage.read(file.file.url, max(0, size - _MAX_NEWLINE_BYTES), size) or b""
    return not ending.rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 adds a zero byte
