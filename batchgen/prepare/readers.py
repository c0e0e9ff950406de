"""Reads a group of files, and stores each window as tasks or as a sorted segment."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from batchgen.errors import UsageError
from batchgen.order import segments
from batchgen.order.tasks import store_tasks
from batchgen.prepare.pieces import count_piece
from batchgen.render.renderer import Renderer
from batchgen.render.selection import with_fraction
from batchgen.render.windows import Window, read_windows
from batchgen.spec.job import Job
from batchgen.state import upgrade
from batchgen.state.documents import COUNTING, Cursor, Manifest, Scope
from batchgen.state.output import Output, window_name
from batchgen.state.preparation import OpenGroup


def read_group(
    job: Job, output: Output, scope: Scope, group: OpenGroup, replicas: int | None
) -> Iterator[Manifest]:
    """Yields a manifest for each window, which the caller has yet to store."""
    job = _job_for_reading(job, output, group)
    dropped = frozenset(file.url for file in group.files if scope.drops(file.url, group.snapshot))
    if group.stage == COUNTING:
        yield _count(job, group, is_dropped=bool(dropped))
        return
    _refuse_lost_place(group, dropped)
    renderer = Renderer(job, group.alias)
    windows = read_windows(
        job, group.files, group.cursor, dropped, group.piece, renderer, group.rules
    )
    for number in itertools.count(group.window):
        yield _store(job, output, group, number, next(windows), replicas)


def _job_for_reading(job: Job, output: Output, group: OpenGroup) -> Job:
    """Returns the job with the stored settings that decide which records the files give."""
    job = job.model_copy(update={"input": job.input.read_as(group.format, group.csv)})
    if job.input.chunk:  # the model's tokenizer decides where chunks end
        job = job.at_commit(output.require_job().model_revision)
    return with_fraction(job, group.sample_fraction)


def _count(job: Job, group: OpenGroup, is_dropped: bool) -> Manifest:
    """Returns the only manifest of a piece in the counting stage."""
    assert group.piece
    counted = Cursor() if is_dropped else count_piece(job, group.files[0], group.piece)
    return Manifest(
        snapshot=group.snapshot,
        stage=COUNTING,
        group=group.group,
        window=0,
        tasks=[],
        records={},
        next=None,
        counted=counted,
    )


def _refuse_lost_place(group: OpenGroup, dropped: frozenset[str]) -> None:
    """Raises if reading cannot resume where it stopped in a file.

    A submit has dropped such a file, and added it again. A retry lists no input, and so cannot.
    """
    if not group.cursor.pieces:
        return
    file = group.files[group.cursor.file]
    if file.url not in dropped and upgrade.is_place_lost(file, group.cursor):
        raise UsageError(
            f"{file.url} is half read, and its text now comes out differently.\n"
            "Finished records are saved. Run `batchgen submit`, which reads all of it again."
        )


def _store(
    job: Job, output: Output, group: OpenGroup, number: int, window: Window, replicas: int | None
) -> Manifest:
    """Stores the window's records, and returns the manifest that would commit them."""
    manifest = Manifest(
        snapshot=group.snapshot,
        group=group.group,
        window=number,
        tasks=[],
        records={index: len(records) for index, records in window.records.items() if records},
        next=window.next,
        unreadable=window.unreadable,
        digests=window.digests,
        other_models=window.other_models,
        share_read=window.share_read,
        without_items=window.without_items,
    )
    name = window_name(*group.key, number)
    records = window.all_records()
    if group.orders_job:
        keyed = segments.with_keys(records, group.group, number)
        segment = segments.store(output, name, keyed)
        return replace(manifest, segment=segment, new_bytes=segments.new_bytes(keyed))
    windows_in_snapshot = max(1, group.snapshot_bytes / max(1, window.input_bytes))
    snapshot_records = len(records) * windows_in_snapshot
    tasks = store_tasks(job, output, name, records, snapshot_records, replicas)
    return replace(manifest, tasks=tasks)
