"""Gathers one range of keys from a set of segments, and stores it as tasks or as new segments."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from batchgen.errors import StorageError
from batchgen.order import segments
from batchgen.order.segments import Block, Keyed
from batchgen.order.tasks import store_tasks
from batchgen.render import windows
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, Exchange, Manifest, SegmentRef
from batchgen.state.output import Output, window_name
from batchgen.state.preparation import Step
from batchgen.storage.base import in_parallel

_Blocks = dict[SegmentRef, list[Block]]


def merge_windows(job: Job, output: Output, step: Step, replicas: int | None) -> Iterator[Manifest]:
    """Yields a manifest for each window, which the caller has yet to store."""
    url = output.exchange_url(step.snapshot, step.stage)
    if (exchange := output.read(url, Exchange)) is None:
        raise StorageError(f"{url} is missing. Choose a new output.path.")
    merge = exchange.merges[step.group]
    refs, low = exchange.sets[merge.set], max(merge.low, step.cursor.key)
    found = in_parallel(
        lambda ref: _within(segments.read_index(output, ref), low, merge.high), refs
    )
    blocks = dict(zip(refs, found, strict=True))
    for number in itertools.count(step.window):
        end = _end_of_window(blocks, low)
        keyed = _read(output, blocks, low, end or merge.high)
        name, next_ = window_name(*step.key, number), Cursor(key=end) if end else None
        manifest = Manifest(step.snapshot, step.group, number, [], {}, next_, stage=step.stage)
        if exchange.is_last:
            tasks = store_tasks(
                job, output, name, [r for _, r in keyed], exchange.records, replicas
            )
            manifest = replace(manifest, tasks=tasks, new_bytes=segments.new_bytes(keyed))
        else:
            manifest = replace(manifest, segment=segments.store(output, name, keyed))
        del keyed
        yield manifest
        if end is None:
            return
        low = end


def _within(blocks: list[Block], low: bytes, high: bytes | None) -> list[Block]:
    return [b for b in blocks if b.last >= low and (high is None or b.first < high)]


def _end_of_window(blocks: _Blocks, low: bytes) -> bytes | None:
    """Returns the key at which a window from `low` on is full, or None if the rest fits."""
    records = size = 0
    ahead = (block for some in blocks.values() for block in some if block.first >= low)
    for block in sorted(ahead, key=lambda block: block.first):
        if records >= windows.WINDOW_RECORDS or size >= windows.WINDOW_BYTES:
            return block.first
        records, size = records + block.records, size + block.size
    return None


def _read(output: Output, blocks: _Blocks, low: bytes, high: bytes | None) -> list[Keyed]:
    wanted = {ref: some for ref, all_ in blocks.items() if (some := _within(all_, low, high))}
    fetched = in_parallel(lambda ref: segments.fetch(output, ref, wanted[ref]), wanted)
    found = itertools.chain.from_iterable(fetched)
    keyed = [pair for pair in found if pair[0] >= low and (high is None or pair[0] < high)]
    keyed.sort(key=segments.by_key)
    return keyed
