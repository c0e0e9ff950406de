"""Divides a stage's segments among the merges of the next, by ranges of keys."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from batchgen.render import windows
from batchgen.state.documents import Exchange, Manifest, Merge, Segment, SegmentRef

# The most segments for one merge, which makes two storage requests for each. If a range of keys
# has more, another stage is added.
MAX_SEGMENTS = 256
# Three exchanges are enough for two petabytes.
_LAST_STAGE = 3
# A merge aims at this share of a window, so that most need only one.
_FULLNESS = 0.75

_Range = tuple[bytes, bytes | None]  # as a Merge's `low` and `high`
_ALL_KEYS: _Range = (b"", None)


def next_exchange(snapshot: int, latest: Exchange | None, done: Iterable[Manifest]) -> Exchange:
    """`done` holds all the manifests of the stage before: the readers', or those of `latest`.

    A range of keys with too many segments is merged in several sets. That leaves narrower ranges
    with few segments each, for the next exchange.
    """
    ranges = _segments_by_range(latest, done)
    stage = latest.stage + 1 if latest else 1
    has_few_segments = all(len(segments) <= MAX_SEGMENTS for segments in ranges.values())
    is_last = has_few_segments or stage == _LAST_STAGE
    sets: list[list[SegmentRef]] = []
    merges: list[Merge] = []
    records = 0
    for (low, high), segments in ranges.items():
        records += sum(segment.records for segment in segments)
        set_count = 1 if is_last else math.ceil(len(segments) / MAX_SEGMENTS)
        splitters = _splitters(segments, set_count * _FULLNESS)
        narrow_ranges = list(zip([low, *splitters], [*splitters, high], strict=True))
        for n in range(set_count):  # each set takes every so many of the segments
            for narrow_low, narrow_high in narrow_ranges:
                merges.append(Merge(set=len(sets), low=narrow_low, high=narrow_high))
            sets.append([segment.ref for segment in segments[n::set_count]])
    return Exchange(snapshot, stage, sets, merges, is_last, records)


def _segments_by_range(
    latest: Exchange | None, done: Iterable[Manifest]
) -> dict[_Range, list[Segment]]:
    ranges: dict[_Range, list[Segment]] = defaultdict(list)
    for manifest in done:
        if manifest.segment is None:
            continue
        if latest is None:  # a reader's segment may hold any key
            ranges[_ALL_KEYS].append(manifest.segment)
        else:
            merge = latest.merges[manifest.group]
            ranges[merge.low, merge.high].append(manifest.segment)
    return ranges


def _splitters(segments: list[Segment], windows_per_range: float) -> list[bytes]:
    """Returns rising keys that cut the segments' records into ranges of about that size."""
    # Each sampled key stands for an equal share of its segment. All sizes here are in windows.
    samples = sorted(
        (key, _size_in_windows(segment) / len(segment.samples))
        for segment in segments
        for key in segment.samples
    )
    keys = [key for key, _ in samples]
    sizes = [size for _, size in samples]
    size_below = list(itertools.accumulate(sizes, initial=0.0))  # each key, and then the total
    total = size_below[-1]
    range_size = total / math.ceil(total / windows_per_range)
    splitters = set()
    for index in range(1, len(keys)):
        is_in_new_range = size_below[index - 1] // range_size < size_below[index] // range_size
        if is_in_new_range and keys[index] != keys[0]:
            splitters.add(keys[index])
    return sorted(splitters)


def _size_in_windows(segment: Segment) -> float:
    return max(segment.size / windows.WINDOW_BYTES, segment.records / windows.WINDOW_RECORDS)
