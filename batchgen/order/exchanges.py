"""Divides a stage's segments among the merges of the next, by ranges of keys."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from batchgen.render import windows
from batchgen.state.documents import Exchange, Manifest, Merge, Segment

# A merge makes two requests for each of its segments. With more than this, there is a stage more.
MAX_SEGMENTS = 256
# Three exchanges are enough for two petabytes.
_LAST_STAGE = 3
# A merge aims at this share of a window, so that most need only one.
_FULLNESS = 0.75

_Range = tuple[bytes, bytes | None]


def next_exchange(snapshot: int, latest: Exchange | None, done: Iterable[Manifest]) -> Exchange:
    """`done` holds all the manifests of the stage before: the readers', or those of `latest`.

    A range of keys with too many segments is merged in several sets. That leaves narrower ranges
    with few segments each, for the next exchange.
    """
    ranges: dict[_Range, list[Segment]] = defaultdict(list)
    for manifest in done:
        if manifest.segment:
            merge = latest.merges[manifest.group] if latest else Merge(0, b"", None)
            ranges[merge.low, merge.high].append(manifest.segment)
    stage = latest.stage + 1 if latest else 1
    is_last = stage == _LAST_STAGE or all(len(s) <= MAX_SEGMENTS for s in ranges.values())
    records = sum(segment.records for segments in ranges.values() for segment in segments)
    exchange = Exchange(snapshot, stage, [], [], is_last, records)
    for (low, high), segments in ranges.items():
        sets = 1 if is_last else math.ceil(len(segments) / MAX_SEGMENTS)
        lows = [low, *_splitters(segments, sets * _FULLNESS)]
        for n in range(sets):
            narrower = zip(lows, [*lows[1:], high], strict=True)
            exchange.merges.extend(Merge(len(exchange.sets), *range_) for range_ in narrower)
            exchange.sets.append([segment.ref for segment in segments[n::sets]])
    return exchange


def _splitters(segments: list[Segment], windows_in_range: float) -> list[bytes]:
    """Returns rising keys that cut the segments' records into ranges of about that size."""
    samples = sorted(
        (key, _in_windows(segment) / len(segment.samples))
        for segment in segments
        for key in segment.samples
    )
    below = list(itertools.accumulate((weight for _, weight in samples), initial=0.0))
    step = below[-1] / math.ceil(below[-1] / windows_in_range)
    found = {
        key
        for (key, _), before, until in zip(samples[1:], below, below[1:], strict=False)
        if before // step < until // step
    }
    return sorted(found - {samples[0][0]})


def _in_windows(segment: Segment) -> float:
    return max(segment.size / windows.WINDOW_BYTES, segment.records / windows.WINDOW_RECORDS)
