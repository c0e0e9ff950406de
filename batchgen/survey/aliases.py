"""Finds the one other name for the job's model that its records may use."""

from contextlib import suppress

from batchgen.records import InvalidRecord
from batchgen.render.renderer import Renderer
from batchgen.survey.record import SurveyedRecord
from batchgen.survey.survey import Survey

_MAX_FILES = 200
_MAX_RECORDS = 200_000
_MAX_BYTES = 256 << 20
# Most inputs name no model at all. Until a record does, a file gets at most this share of those.
_SHARE_WITHOUT_NAMES = 0.05


def first_alias(survey: Survey) -> str | None:
    """Returns the first name that is neither the job's model nor an adapter, in input order.

    Returns None if the input has none. Returns "" if only a part of a large input was read, and
    had none: the job then allows no alias, or each reader might choose a different one.
    """
    if survey.job.model.adapters:  # such a job allows no other name
        return None
    renderer = survey.renderer
    # In an earlier job's results, `model` says what answered there.
    files = [file for file in survey.files if not file.origin]
    stride = len(files) // _MAX_FILES + 1
    spread = files[::stride]
    saw_all = len(spread) == len(files)
    saw_a_name = False
    opened_bytes = 0
    for file in spread:
        if opened_bytes > _MAX_BYTES and not saw_a_name:
            return ""
        opened_bytes += file.size
        bytes_read = 0
        for record in survey.records(file):
            if named := _model_in(renderer, record):
                if renderer.models.is_other(named):
                    return named
                saw_a_name = True
            bytes_read += record.raw.size
            share_used = max(record.row / _MAX_RECORDS, bytes_read / _MAX_BYTES)
            max_share = 1 / len(spread)
            if not saw_a_name:
                max_share = min(max_share, _SHARE_WITHOUT_NAMES)
            if share_used > max_share:
                saw_all = False
                break
    return None if saw_all else ""


def _model_in(renderer: Renderer, record: SurveyedRecord) -> str | None:
    """Returns the model that a record names, if the record is one that the job runs."""
    with suppress(InvalidRecord):
        named = renderer.models.named_in(record.fields)
        if named and renderer.keeps(record.raw, record.source):
            return named
    return None
