"""Finds the one other name for the job's model that its records may use."""

from contextlib import suppress

from batchgen.records import InvalidRecord
from batchgen.render.renderer import Renderer
from batchgen.survey.held import SurveyedRecord
from batchgen.survey.survey import Survey

_MAX_FILES = 200
_MAX_RECORDS = 200_000
_MAX_BYTES = 256 << 20
# Most inputs name no model at all, and are left after this share of the limits.
_SHARE_WITHOUT_NAMES = 0.05


def first_alias(survey: Survey) -> str | None:
    """Returns the first name that is neither the job's model nor an adapter, in input order.

    None means that there is none. "" means that there was none in the part of a large input that
    was read, so that no reader of these files may choose one of its own.
    """
    if survey.job.model.adapters:  # such a job allows no other name
        return None
    renderer = survey.renderer
    own = [file for file in survey.files if not file.origin]  # there, `model` says what answered
    spread = own[:: len(own) // _MAX_FILES + 1]
    saw_all = len(spread) == len(own)
    names_any = False
    opened_bytes = 0
    for file in spread:
        if opened_bytes > _MAX_BYTES and not names_any:
            return ""
        opened_bytes += file.size
        size = 0
        for record in survey.records(file):
            named = _model_in(renderer, record)
            if named and renderer.models.is_other(named):
                return named
            names_any = names_any or bool(named)
            size += record.raw.size
            spent = max(record.row / _MAX_RECORDS, size / _MAX_BYTES)
            if spent > min(1 / len(spread), 1 if names_any else _SHARE_WITHOUT_NAMES):
                saw_all = False
                break
    return None if saw_all else ""


def _model_in(renderer: Renderer, record: SurveyedRecord) -> str | None:
    """Returns the model that a record names, if the record is one that the job runs."""
    with suppress(InvalidRecord):
        named = renderer.models.named_in(record.fields)
        return named if named and renderer.keeps(record.raw, record.source) else None
    return None
