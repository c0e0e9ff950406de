"""Reads the input for `plan`, with one reader for each group of files or piece of one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from batchgen.errors import BatchgenError
from batchgen.planning.counting import Counts, count_window
from batchgen.planning.distinct import hash_of
from batchgen.planning.field_order import NotingRenderer
from batchgen.planning.repeats import RecordIndex
from batchgen.planning.report import PlanReport
from batchgen.planning.tokens import TokenizerSource
from batchgen.pool.context import Context
from batchgen.prepare.arrangement import lay_out
from batchgen.prepare.pieces import count_piece
from batchgen.render.windows import read_windows
from batchgen.sources.files import SMALL_INPUT_BYTES, weight
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile, Piece, Snapshot
from batchgen.state.output import Output
from batchgen.state.preparation import piece_starts
from batchgen.storage.space import explaining_full_scratch
from batchgen.survey.aliases import first_alias
from batchgen.survey.survey import Survey

Found = TypeVar("Found")


def plan_input(
    job: Job, survey: Survey, source: TokenizerSource, connect: Callable[[Job], Context]
) -> PlanReport:
    """Only a large input makes it `connect` to Ray. `job` has its sample as a fraction."""
    files = survey.files
    run_each: Callable[[Any, list[Any]], Iterator[Any]] = partial(_here, job)
    if sum(map(weight, files)) > SMALL_INPUT_BYTES:
        context = connect(job)
        from batchgen.pool import mapping

        run_each = partial(mapping.flat_map, context)
    alias = _stored_alias(job) or first_alias(survey)
    groups, pieces, order, estimate = lay_out(survey)
    survey.release()
    uncounted = [(n, groups[n][0], piece) for n, piece in pieces.items() if piece.needs_count]
    starts = piece_starts(pieces, dict(run_each(_count_piece, uncounted)))
    numbers = {file.url: number for number, file in enumerate(files)}
    readings = [
        (source, alias, numbers[group[0].url], group, starts.get(n, Cursor()), pieces.get(n))
        for n, group in enumerate(groups)
    ]
    total = Counts()
    with explaining_full_scratch():
        index = RecordIndex()
        for counts, ids, requests in run_each(_count_group, readings):
            total.add(counts)
            index.add(ids, requests)
        repeats = index.repeats(list(numbers))
    return total.report(job, len(files), source, repeats, order, estimate)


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
    job: Job,
    source: TokenizerSource,
    alias: str | None,
    first: int,
    files: list[InputFile],
    start: Cursor,
    piece: Piece | None,
) -> Iterator[tuple[Counts, list[tuple[str, int, int]], list[int]]]:
    """Yields each window's counts, its ids with their places, and its requests' hashes."""
    renderer = NotingRenderer(job, alias)
    # A record's pieces share its id, in this job and in the jobs that follow it.
    shares_ids = job.input.splits_records or any(file.origin for file in files)
    for window in read_windows(job, files, start, piece=piece, renderer=renderer):
        ids = [
            (record.id, first + index, line)
            for index, records in window.records.items()
            for record, line in zip(records, window.lines[index], strict=True)
            if record.id != f"{record.source}:{record.row}" and not shares_ids
        ]
        counts, mergeable = count_window(job, source, files, window)
        counts.field_orders, counts.notes = renderer.take_notes(), dict(renderer.notes)
        hashes = list(map(hash_of, mergeable))
        del window, mergeable
        yield counts, ids, hashes


def _here(job: Job, function: Callable[..., Iterator[Found]], calls: list[Any]) -> Iterator[Found]:
    return (found for arguments in calls for found in function(job, *arguments))
