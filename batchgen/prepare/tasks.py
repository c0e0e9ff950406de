"""Turns a group of files into stored tasks, one window at a time."""

import uuid
from collections.abc import Iterator

import msgspec

from batchgen.prepare import ordering
from batchgen.prepare.windows import Window, read_windows
from batchgen.records import Record
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import CsvSpec, Job, OptimizeSpec
from batchgen.state import tables
from batchgen.state.documents import Cursor, Manifest, Scope, TaskRef
from batchgen.state.ledger import OpenGroup
from batchgen.state.output import Output, window_name
from batchgen.storage.base import in_parallel

Duplicates = list[Record]  # identical requests, which are sent once

# An answer's token takes far longer than a prompt's byte.
_COST_OF_ANSWER_TOKEN = 100
_UNLIMITED_TOKENS = 1 << 20


class _Params(msgspec.Struct):
    """Holds the few fields of a body that ordering reads."""

    temperature: object = None
    max_tokens: object = None
    max_completion_tokens: object = None


_read_params = msgspec.json.Decoder(_Params).decode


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


def find_duplicates(records: list[Record], deduplicate: bool) -> tuple[list[Duplicates], list[int]]:
    """Groups the records by request, and gives each request a rough cost."""
    requests: list[Duplicates] = []
    costs: list[int] = []
    shared: dict[bytes, Duplicates] = {}
    latest = None
    for record in records:
        if (duplicates := shared.get(record.body)) is not None:
            duplicates.append(record)
            continue
        requests.append([record])
        if not record.body:
            costs.append(0)
            continue
        if (key := (record.kind, _read_params(record.body))) != latest:  # seldom, in most jobs
            latest, kind, params = key, KINDS[record.kind], msgspec.structs.asdict(key[1])
            limit = kind.answer_tokens(params)
            answer_cost = (_UNLIMITED_TOKENS if limit is None else limit) * _COST_OF_ANSWER_TOKEN
            may_share = deduplicate and kind.is_deterministic(params)
        costs.append(answer_cost + len(record.body))
        if may_share:
            shared[record.body] = requests[-1]
    return requests, costs


def cut_tasks(records: list[Record], optimize: OptimizeSpec, size: int) -> list[list[Duplicates]]:
    requests, costs = find_duplicates(records, optimize.deduplicate)
    shared = [0] * len(requests)
    if optimize.order:
        # Padding makes the model's name a whole step, so that each adapter is a branch.
        places = ordering.order([_sort_key(duplicates[0].body) for duplicates in requests], costs)
        requests, shared = (
            [requests[place.item] for place in places],
            [place.shared for place in places],
        )
    sizes = [len(duplicates[0].body) + len(duplicates[0].input) for duplicates in requests]
    return [requests[task.start : task.stop] for task in ordering.cut(shared, sizes, size)]


def _sort_key(body: bytes) -> bytes:
    model, _, rest = body.partition(b'","')
    return model.ljust(len(model) + -len(model) % ordering.STEP_BYTES) + rest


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
