"""Finds the one other name for the job's model that its records may use."""

from collections.abc import Iterator
from contextlib import suppress

from batchgen.errors import UnreadableFileError
from batchgen.records import InvalidRecord
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.files import read_records
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile

_MOST_FILES, _MOST_RECORDS, _MOST_BYTES = 200, 200_000, 256 << 20
# Most inputs name no model at all, and are left after this share of a full look.
_GLANCE = 0.05


def first_alias(job: Job, files: list[InputFile]) -> str | None:
    """Returns the first name that is neither the job's model nor an adapter, in input order.

    None means that there is none. "" means that there was none in the part of a large input that
    was looked at, so that no reader of these files may choose one of its own.
    """
    renderer = Renderer(job)
    own = [file for file in files if not file.origin]  # there, `model` says what answered
    spread = own[:: len(own) // _MOST_FILES + 1]
    saw_all, names_any, opened = len(spread) == len(own), False, 0
    for file in spread:
        if opened > _MOST_BYTES and not names_any:
            return ""
        opened, size = opened + file.size, 0
        for count, (named, more) in enumerate(_names(job, renderer, file)):
            if named and renderer.models.is_other(named):
                return named
            names_any, size = names_any or bool(named), size + more
            spent = max(count / _MOST_RECORDS, size / _MOST_BYTES)
            if spent > min(1 / len(spread), 1 if names_any else _GLANCE):
                saw_all = False
                break
    return None if saw_all else ""


def _names(job: Job, renderer: Renderer, file: InputFile) -> Iterator[tuple[str | None, int]]:
    """Yields the model that each record names, if it is one that the job runs, and its size."""
    with suppress(UnreadableFileError):  # its reader reports that
        for raw in read_records(OpenFile(file, job.input, renderer), Cursor()):
            named = None
            with suppress(InvalidRecord):
                named = renderer.models.named_in(renderer.fields(raw, file.url))
            yield (named if named and renderer.keeps(raw, file.url) else None), raw.size
