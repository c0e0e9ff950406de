"""Stores a window's records as tasks."""

import uuid

from batchgen.order import ordering
from batchgen.order.cutting import cut_tasks
from batchgen.records import Record
from batchgen.spec.job import Job
from batchgen.state import tables
from batchgen.state.documents import TaskRef
from batchgen.state.output import Output
from batchgen.storage.base import in_parallel


def store_tasks(
    job: Job,
    output: Output,
    window: str,
    records: list[Record],
    snapshot_records: float,
    replicas: int | None,
) -> list[TaskRef]:
    """`snapshot_records`, roughly how many records the whole snapshot has, sets the tasks' size."""
    size = ordering.task_size(snapshot_records, replicas or 1)
    if replicas and job.engine.traits.manages_gpus:
        size = max(size, ordering.batch_task_size(snapshot_records, replicas))
    tasks = cut_tasks(records, job.optimize, size)
    writer = uuid.uuid4().hex[:8]
    refs = [
        TaskRef(name=f"{window}-{n:04}", writer=writer, records=sum(map(len, requests)))
        for n, requests in enumerate(tasks)
    ]
    # Encoded in this thread: Arrow's allocator keeps memory for each thread that has used it.
    encoded = {
        output.task_url(ref): tables.to_bytes(tables.task_table(requests))
        for ref, requests in zip(refs, tasks, strict=True)
    }
    in_parallel(lambda url: output.storage.put(url, encoded[url]), encoded)
    return refs
