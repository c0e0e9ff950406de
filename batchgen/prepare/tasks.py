"""Turns a group of files into stored tasks, one window at a time."""

import uuid
from collections.abc import Iterator

from batchgen.prepare import ordering
from batchgen.prepare.cutting import cut_tasks
from batchgen.prepare.windows import Window, read_windows
from batchgen.spec.job import CsvSpec, Job
from batchgen.state import tables
from batchgen.state.documents import Cursor, Manifest, Scope, TaskRef
from batchgen.state.ledger import OpenGroup
from batchgen.state.output import Output, window_name
from batchgen.storage.base import in_parallel


def prepare_group(
    job: Job, output: Output, scope: Scope, group: OpenGroup, replicas: int | None = None
) -> Iterator[Manifest]:
    """Yields each window's stored manifest. If another reader stored one first, it is adopted."""
    reading = {"format": group.format, "csv": CsvSpec(**group.csv)}
    job = job.model_copy(update={"input": job.input.model_copy(update=reading)})
    dropped = frozenset(file.url for file in group.files if scope.drops(file.url, group.snapshot))
    number = group.window
    cursor: Cursor | None = group.cursor
    windows: Iterator[Window] | None = None
    while cursor is not None:
        stored = output.read(output.manifest_url(group.snapshot, group.group, number), Manifest)
        mine = None
        if stored is None:
            windows = windows or read_windows(job, group.files, cursor, dropped)
            mine = _store_tasks(job, output, group, number, next(windows), replicas)
            stored = output.add_manifest(mine)
        if stored != mine:
            windows = None
        yield stored
        cursor, number = stored.next, number + 1


def _store_tasks(
    job: Job, output: Output, group: OpenGroup, number: int, window: Window, replicas: int | None
) -> Manifest:
    records = window.all_records()
    in_snapshot = len(records) * max(1, group.snapshot_bytes / max(1, window.input_bytes))
    size = ordering.task_size(in_snapshot, replicas or 1)
    if replicas and job.engine.type == "vllm":
        size = max(size, ordering.batch_task_size(in_snapshot, replicas))
    tasks = cut_tasks(records, job.optimize, size)
    name, writer = window_name(group.snapshot, group.group, number), uuid.uuid4().hex[:8]
    refs = [
        TaskRef(f"{name}-{n:04}", writer, sum(map(len, requests)))
        for n, requests in enumerate(tasks)
    ]
    # Encoded in this thread: Arrow's allocator keeps memory for each thread that has used it.
    encoded = {
        output.task_url(ref): tables.to_bytes(tables.task_table(requests))
        for ref, requests in zip(refs, tasks, strict=True)
    }
    in_parallel(lambda url: output.storage.put(url, encoded[url]), encoded)
    return Manifest(
        group.snapshot,
        group.group,
        number,
        refs,
        {index: len(found) for index, found in window.records.items() if found},
        window.next,
        window.unreadable,
        window.digests,
        window.other_models,
    )
