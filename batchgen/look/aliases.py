"""Finds the one other name for the job's model that its records may use."""

from contextlib import suppress

from batchgen.records import InvalidRecord
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.sources.look import Look
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile

_MOST_FILES, _MOST_RECORDS, _MOST_BYTES = 200, 200_000, 256 << 20
# Most inputs name no model at all, and are left after this share of a full look.
_GLANCE = 0.05


def first_alias(job: Job, files: list[InputFile]) -> str | None:
    """Returns the first name that is neither the job's model nor an adapter, in input order.

    None means that there is none. "" means that there was none in the part of a large input that
    was looked at, so that no reader of these files may choose one of its own.
    """
    if job.model.adapters:  # such a job allows no other name
        return None
    renderer, look = Renderer(job), Look(job.input, files)
    own = [file for file in files if not file.origin]  # there, `model` says what answered
    spread = own[:: len(own) // _MOST_FILES + 1]
    saw_all, names_any, opened = len(spread) == len(own), False, 0
    for file in spread:
        if opened > _MOST_BYTES and not names_any:
            return ""
        opened, size = opened + file.size, 0
        for count, raw in enumerate(look.records(file, renderer)):
            named = _model_in(renderer, raw, file.url)
            if named and renderer.models.is_other(named):
                return named
            names_any, size = names_any or bool(named), size + raw.size
            spent = max(count / _MOST_RECORDS, size / _MOST_BYTES)
            if spent > min(1 / len(spread), 1 if names_any else _GLANCE):
                saw_all = False
                break
    return None if saw_all else ""


def _model_in(renderer: Renderer, raw: RawRecord, source: str) -> str | None:
    """Returns the model that a record names, if the record is one that the job runs."""
    with suppress(InvalidRecord):
        named = renderer.models.named_in(renderer.fields(raw, source))
        return named if named and renderer.keeps(raw, source) else None
    return None
