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
from batchgen.state.preparation import WorkItem
from batchgen.storage.base import in_parallel

_Blocks = dict[SegmentRef, list[Block]]


def merge_windows(
    job: Job, output: Output, item: WorkItem, replicas: int | None
) -> Iterator[Manifest]:
    """Yields a manifest for each window, which the caller has yet to store."""
    exchange = _read_exchange(output, item)
    merge = exchange.merges[item.group]
    low = max(merge.low, item.cursor.key)
    blocks = _read_indexes(output, exchange.sets[merge.set], low, merge.high)
    for number in itertools.count(item.window):
        end = _end_of_window(blocks, low)
        keyed = _read(output, blocks, low, end or merge.high)
        manifest = Manifest(
            snapshot=item.snapshot,
            stage=item.stage,
            group=item.group,
            window=number,
            tasks=[],
            records={},
            next=Cursor(key=end) if end else None,
        )
        name = window_name(*item.key, number)
        if exchange.is_last:
            records = [record for _, record in keyed]
            tasks = store_tasks(job, output, name, records, exchange.records, replicas)
            manifest = replace(manifest, tasks=tasks, new_bytes=segments.new_bytes(keyed))
            del records
        else:
            manifest = replace(manifest, segment=segments.store(output, name, keyed))
        del keyed  # or this window's records would stay in memory while the next is read
        yield manifest
        if end is None:
            return
        low = end


def _read_exchange(output: Output, item: WorkItem) -> Exchange:
    url = output.exchange_url(item.snapshot, item.stage)
    exchange = output.read(url, Exchange)
    if exchange is None:
        raise StorageError(f"{url} is missing. Choose a new output.path.")
    return exchange


def _read_indexes(
    output: Output, refs: list[SegmentRef], low: bytes, high: bytes | None
) -> _Blocks:
    """Returns the blocks of each segment that may hold keys of the range."""

    def blocks_of(ref: SegmentRef) -> list[Block]:
        return _overlapping(segments.read_index(output, ref), low, high)

    return dict(zip(refs, in_parallel(blocks_of, refs), strict=True))


def _overlapping(blocks: list[Block], low: bytes, high: bytes | None) -> list[Block]:
    return [block for block in blocks if block.last >= low and (high is None or block.first < high)]


def _end_of_window(blocks: _Blocks, low: bytes) -> bytes | None:
    """Returns the key at which a window from `low` on is full, or None if the rest fits."""
    all_blocks = itertools.chain.from_iterable(blocks.values())
    ahead = [block for block in all_blocks if block.first >= low]
    records = 0
    size = 0
    for block in sorted(ahead, key=lambda block: block.first):
        if records >= windows.WINDOW_RECORDS or size >= windows.WINDOW_BYTES:
            return block.first
        records += block.records
        size += block.size
    return None


def _read(output: Output, blocks: _Blocks, low: bytes, high: bytes | None) -> list[Keyed]:
    """Returns the records with keys from `low` to just before `high`, in key order."""
    wanted: _Blocks = {}
    for ref, segment_blocks in blocks.items():
        if overlapping := _overlapping(segment_blocks, low, high):
            wanted[ref] = overlapping
    fetched = in_parallel(lambda ref: segments.fetch(output, ref, wanted[ref]), wanted)
    keyed = []
    for pair in itertools.chain.from_iterable(fetched):
        key, _ = pair
        if key >= low and (high is None or key < high):
            keyed.append(pair)
    keyed.sort(key=segments.by_key)
    return keyed
