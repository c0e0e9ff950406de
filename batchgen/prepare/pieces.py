"""Splits a large file into pieces that readers take at the same time."""

import math

from batchgen.errors import UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.files import weight
from batchgen.sources.reading import explaining_damage, source_for
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile, Piece
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import storage_for
from batchgen.survey.survey import Survey


def split_groups(
    survey: Survey, groups: list[list[InputFile]], max_bytes: float
) -> tuple[list[list[InputFile]], dict[int, Piece]]:
    """Returns the groups, with a large file's group repeated once for each of its pieces.

    Also returns the pieces, by the number of their group.
    """
    pieces_of_groups = in_parallel(lambda group: _pieces_of(survey, group, max_bytes), groups)
    new_groups: list[list[InputFile]] = []
    pieces: dict[int, Piece] = {}
    for group, pieces_of_group in zip(groups, pieces_of_groups, strict=True):
        if len(pieces_of_group) < 2:
            new_groups.append(group)
            continue
        for piece in pieces_of_group:
            pieces[len(new_groups)] = piece
            new_groups.append(group)
    return new_groups, pieces


def _pieces_of(survey: Survey, group: list[InputFile], max_bytes: float) -> list[Piece]:
    """Returns no pieces, unless the group is one large file that can be split."""
    count = math.ceil(weight(group[0]) / max_bytes)
    if len(group) > 1 or count < 2:
        return []
    # With items or chunks, a piece's first row is known only once all before it are read.
    if survey.job.input.splits_records:
        return []
    file = OpenFile(group[0], survey.job.input, survey.renderer)
    try:
        with explaining_damage():
            return source_for(file).split(file, count)
    except UnreadableFileError:  # the file's reader will meet the same error, and report it
        return []


def count_piece(job: Job, stored: InputFile, piece: Piece) -> Cursor:
    """Returns how many records and lines the piece has, and the offset at which they end.

    A wrong count would misnumber every later row, so any trouble here ends the run.
    """
    file = OpenFile(stored, job.input, Renderer(job), piece=piece)
    try:
        with explaining_damage():
            counted = source_for(file).count(file)
        entry = storage_for(stored.url, job.input.storage_options).stat(stored.url)
        if entry is None or entry.content_tag != stored.content_tag:
            raise UnreadableFileError("it changed or was removed while it was being read")
    except UnreadableFileError as error:
        raise UnreadableFileError(
            f"{stored.url} could not be read to its end: {error}.\n"
            "Finished records are saved. Restore it and submit again, or pass --sync-input."
        ) from None
    return counted
