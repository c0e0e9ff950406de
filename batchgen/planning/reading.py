"""Reads the input for `plan`, with one reader for each group of files or piece of one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from batchgen.errors import BatchgenError
from batchgen.planning.cascade import known_task, plan_cascade
from batchgen.planning.counting import Counts, count_window
from batchgen.planning.distinct import hash_of
from batchgen.planning.field_order import NotingRenderer
from batchgen.planning.repeats import RecordIndex
from batchgen.planning.report import PlanReport
from batchgen.planning.tokens import TokenizerSource
from batchgen.pool.context import Context
from batchgen.prepare.arrangement import lay_out
from batchgen.prepare.pieces import count_piece
from batchgen.render.windows import Window, read_windows
from batchgen.sources.files import SMALL_INPUT_BYTES, weight
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile, Piece, Snapshot
from batchgen.state.output import Output
from batchgen.state.preparation import piece_starts
from batchgen.storage.space import explaining_full_scratch
from batchgen.survey.aliases import first_alias
from batchgen.survey.survey import Survey

Item = TypeVar("Item")


class _Reading(NamedTuple):
    """Describes what one reader reads."""

    files: list[InputFile]
    first_file_number: int  # among all the job's files
    start: Cursor
    piece: Piece | None


def plan_input(
    job: Job, survey: Survey, source: TokenizerSource, connect: Callable[[Job], Context]
) -> PlanReport:
    """Calls `connect` for Ray only if the input is large. `job` has its sample as a fraction."""
    cheap_task = known_task(job)  # first, since it raises for a misspelt model
    urls = [file.url for file in survey.files]
    flat_map: Callable[[Any, list[Any]], Iterator[Any]] = partial(_flat_map_here, job)
    if sum(map(weight, survey.files)) > SMALL_INPUT_BYTES:
        context = connect(job)
        from batchgen.pool import mapping

        flat_map = partial(mapping.flat_map, context)
    alias = _stored_alias(job) or first_alias(survey)
    groups, pieces, order, order_saving = lay_out(survey)
    survey.release()

    # A piece's first row and line are known only once the pieces before it are counted.
    uncounted = []
    for group, piece in pieces.items():
        if piece.needs_count:
            uncounted.append((group, groups[group][0], piece))
    starts = piece_starts(pieces, dict(flat_map(_count_piece, uncounted)))

    file_numbers = {url: number for number, url in enumerate(urls)}
    calls = []
    for group, files in enumerate(groups):
        start = starts.get(group, Cursor())
        reading = _Reading(files, file_numbers[files[0].url], start, pieces.get(group))
        calls.append((source, alias, reading))
    total = Counts()
    with explaining_full_scratch():
        index = RecordIndex()
        for counts, ids, requests in flat_map(_count_group, calls):
            total.add(counts)
            index.add(ids, requests)
        repeats = index.repeats(list(file_numbers))
    cascade = plan_cascade(job, total.totals, cheap_task) if job.cascade else None
    return total.report(job, len(urls), source, repeats, order, order_saving, cascade)


def _stored_alias(job: Job) -> str | None:
    """Returns the other name for the model that the job has taken, if it has begun."""
    with suppress(BatchgenError):  # an output that cannot be read is for `submit` to refuse
        output = Output.open(job.output)
        for snapshot in output.read_all(output.snapshots, Snapshot):
            if snapshot.alias:
                return snapshot.alias
    return None


def _count_piece(
    job: Job, group: int, file: InputFile, piece: Piece
) -> Iterator[tuple[int, Cursor | None]]:
    yield group, count_piece(job, file, piece)


def _count_group(
    job: Job, source: TokenizerSource, alias: str | None, reading: _Reading
) -> Iterator[tuple[Counts, list[tuple[str, int, int]], list[int]]]:
    """Yields each window's counts, its ids with their places, and its requests' hashes."""
    files = reading.files
    renderer = NotingRenderer(job, alias)
    # A record's items and chunks share its id, in this job and in the jobs that follow it.
    shares_ids = job.input.splits_records or any(file.origin for file in files)
    for window in read_windows(job, files, reading.start, piece=reading.piece, renderer=renderer):
        ids = []
        if not shares_ids:
            ids = _given_ids(window, reading.first_file_number)
        counts, mergeable = count_window(job, source, files, window)
        counts.field_orders = renderer.take_notes()
        counts.notes = dict(renderer.notes)
        hashes = list(map(hash_of, mergeable))
        del window, mergeable  # or they would stay in memory while the next window is read
        yield counts, ids, hashes


def _given_ids(window: Window, first_file_number: int) -> list[tuple[str, int, int]]:
    """Returns each id that the input gave, with its file's number and its line."""
    ids = []
    for index, records in window.records.items():
        for record, line in zip(records, window.lines[index], strict=True):
            is_made_up = record.id == f"{record.source}:{record.row}"
            if not is_made_up:
                ids.append((record.id, first_file_number + index, line))
    return ids


def _flat_map_here(
    job: Job, function: Callable[..., Iterator[Item]], calls: list[Any]
) -> Iterator[Item]:
    for arguments in calls:
        yield from function(job, *arguments)
