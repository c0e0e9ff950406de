"""Collects notes on what is skipped, ignored or assumed, from the starts of a few files."""

from batchgen.render.renderer import MAX_NOTES
from batchgen.sources.streams import HEAD_BYTES
from batchgen.storage.base import in_parallel
from batchgen.survey.survey import Survey

_MAX_FILES = 16
_MAX_RECORDS = 50
_FILES_AT_ONCE = 4


def first_notes(survey: Survey) -> list[str]:
    """Returns the first note of each kind."""
    groups = [survey.renderer.job_notes]
    files = survey.spread(_MAX_FILES)
    heads = in_parallel(
        lambda file: survey.head(file, _MAX_RECORDS, HEAD_BYTES), files, _FILES_AT_ONCE
    )
    for file, head in zip(files, heads, strict=True):
        groups.append(survey.source_notes(file))
        groups += [record.notes for record in head]
    notes: dict[str, str] = {}
    for group in groups:
        for kind, text in group.items():
            if len(notes) < MAX_NOTES:
                notes.setdefault(kind, text)
    return list(notes.values())
