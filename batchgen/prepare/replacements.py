"""Reads a file to its end, before the rows that it replaces are dropped."""

from batchgen.errors import UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import read_records, source_for
from batchgen.sources.text_files import TextFormat
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.base import in_parallel

# Larger files are read one at a time in the calling thread, which a signal can interrupt.
_SMALL_FILE_BYTES = 1 << 20


def unfit_files(job: Job, files: list[InputFile], *, needs_records: bool) -> dict[str, str]:
    """Returns what is wrong with each file that seems to be only partly there, by its URL."""
    renderer = Renderer(job)

    def problem_of(file: InputFile) -> str | None:
        return _problem(OpenFile(file, job.input, renderer), needs_records)

    small = [file for file in files if file.size <= _SMALL_FILE_BYTES]
    large = [file for file in files if file.size > _SMALL_FILE_BYTES]
    problems = [*in_parallel(problem_of, small), *map(problem_of, large)]
    pairs = zip(small + large, problems, strict=True)
    return {file.url: problem for file, problem in pairs if problem}


def _problem(file: OpenFile, needs_records: bool) -> str | None:
    has_records = False
    last_problem = None
    try:
        for raw in read_records(file, Cursor()):
            has_records = has_records or not raw.problem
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
    if not isinstance(source_for(file), TextFormat) or file.stream is not file.stored:
        return False
    size = file.file.size
    ending = file.storage.read(file.file.url, max(0, size - 4), size) or b""
    return not ending.rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 adds a zero byte
