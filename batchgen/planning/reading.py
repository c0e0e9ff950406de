"""Runs `plan` as a Ray Data job, with one reader for each group of files or piece of one."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray

from batchgen.errors import Failure
from batchgen.planning.counting import Counts, count_window
from batchgen.planning.distinct import hash_of
from batchgen.planning.field_order import NotingRenderer
from batchgen.planning.repeats import RecordIndex
from batchgen.planning.report import PlanReport
from batchgen.planning.tokens import TokenizerSource
from batchgen.pool.context import Context
from batchgen.pool.execution import configure_ray_data
from batchgen.prepare.arrangement import choose_order
from batchgen.prepare.pieces import count_piece, split_groups
from batchgen.prepare.snapshots import group_files
from batchgen.render.windows import read_windows
from batchgen.sources.look import Look
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile, Piece
from batchgen.state.preparation import piece_starts
from batchgen.storage.space import explaining_full_scratch

Found = TypeVar("Found")


def plan_input(context: Context, files: list[InputFile], source: TokenizerSource) -> PlanReport:
    configure_ray_data(is_private=context.is_private)
    job, whole = context.job, group_files(files)
    order, estimate = choose_order(job, whole, Look(job.input, files))
    groups, pieces = split_groups(job, whole)
    uncounted = [(n, groups[n][0], piece) for n, piece in pieces.items() if piece.needs_count]
    starts = piece_starts(pieces, dict(_on_cluster(context, _count_piece, uncounted)))
    numbers = {file.url: number for number, file in enumerate(files)}
    readings = [
        (source, numbers[group[0].url], group, starts.get(n, Cursor()), pieces.get(n))
        for n, group in enumerate(groups)
    ]
    total = Counts()
    with explaining_full_scratch():
        index = RecordIndex()
        for counts, ids, requests in _on_cluster(context, _count_group, readings):
            total.add(counts)
            index.add(ids, requests)
        repeats = index.repeats(list(numbers))
    return total.report(job, len(files), source, repeats, order, estimate)


def _count_piece(
    job: Job, group: int, file: InputFile, piece: Piece
) -> Iterator[tuple[int, Cursor | None]]:
    yield group, count_piece(job, file, piece)


def _count_group(
    job: Job,
    source: TokenizerSource,
    first: int,
    files: list[InputFile],
    start: Cursor,
    piece: Piece | None,
) -> Iterator[tuple[Counts, list[tuple[str, int, int]], list[int]]]:
    """Yields each window's counts, its ids with their places, and its requests' hashes."""
    renderer = NotingRenderer(job)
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


def _on_cluster(
    context: Context, function: Callable[..., Iterator[Found]], calls: list[Any]
) -> Iterator[Found]:
    """Calls the function with the job and each tuple of arguments, and yields what it yields."""
    if not calls:
        return
    rows = ray.data.from_items(list(map(pickle.dumps, calls)), override_num_blocks=len(calls))
    results = rows.map_batches(
        _call, fn_args=(context, function), batch_size=1, batch_format="pyarrow"
    )
    for row in results.iter_rows():
        if isinstance(found := pickle.loads(row["item"]), Failure):
            raise found.error()
        yield found


def _call(
    batch: Any, context: Context, function: Callable[..., Iterator[Any]]
) -> Iterator[dict[str, Any]]:
    job = context.enter()
    try:
        for found in function(job, *pickle.loads(batch["item"][0].as_py())):
            yield {"item": [pickle.dumps(found)]}
    except Exception as error:
        yield {"item": [pickle.dumps(Failure.of(error))]}
