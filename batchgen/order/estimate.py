"""Estimates from a sample how much work would be saved by ordering across windows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from batchgen.order import keys
from batchgen.order.sampling import Drawn, Sample

# A request costs about as much as this much text, however short it is.
_REQUEST_BYTES = 320
# Texts may start alike by chance for this long.
_CHANCE_BYTES = 256


class _Fork(NamedTuple):
    """Describes a place where the requests' prefix tree branches."""

    depth: int  # in bytes
    first: int  # the index of the first request under it


def estimate_saving(sample: Sample) -> float:
    """Returns the share of the work under `order: window` that `order: job` would save.

    The work is counted by stretches of text, each of which is computed once in every window that
    holds it. A stretch is *common* if three or more sampled records have it, in several windows.
    It then stands only for itself. Any other is *rare*, and stands for many that the sample
    missed, since a sample holds few of all the pairs.
    """
    drawn = sorted(sample.drawn)
    rate = len(drawn) / sample.records
    # These are in bytes, scaled up to the whole input.
    common_work = 0.0
    common_saved = 0.0
    rare_work = 0.0
    rare_pairs = 0.0
    for length, holders in _stretches(drawn):
        sampled_windows = len({record.window for record in holders})
        is_shared = sampled_windows > 1 and length > _CHANCE_BYTES
        if len(holders) > 2 and sampled_windows > 1:
            windows = min(sample.windows, sampled_windows / rate)
            common_work += length * windows
            if is_shared:
                common_saved += length * max(0, windows - 1)
        else:
            rare_work += length * sampled_windows / rate
            if is_shared:
                rare_pairs += length / rate**2  # the chance of drawing both of a pair
    # In groups of g, there are (g - 1) / 2 pairs for each record, and (g - 1) / g is saved.
    rare_saved = 0.0
    if rare_pairs:
        rare_saved = rare_work * 2 * rare_pairs / (2 * rare_pairs + rare_work)
    return round((rare_saved + common_saved) / (rare_work + common_work), 2)


def _stretches(drawn: list[Drawn]) -> Iterator[tuple[int, list[Drawn]]]:
    """Yields the length of each edge of the requests' prefix tree, with the requests under it."""
    # `shared[n]` is what request n shares with the one before it.
    shared = [0, *itertools.starmap(_shared_bytes, itertools.pairwise(drawn)), 0]
    forks = [_Fork(depth=0, first=0)]  # on the path from the root to the current request
    for index, record in enumerate(drawn):
        with_previous = shared[index]
        with_next = shared[index + 1]
        unshared = _length(record) + _REQUEST_BYTES - max(with_previous, with_next)
        yield unshared, [record]

        first = index
        while forks[-1].depth > with_next:  # no later request is under this fork
            fork = forks.pop()
            first = fork.first
            parent_depth = max(forks[-1].depth, with_next)
            yield fork.depth - parent_depth, drawn[first : index + 1]
        if forks[-1].depth < with_next:
            forks.append(_Fork(with_next, first))


def _length(record: Drawn) -> int:
    """The key may stand for more than the request's own length, since it counts an image too."""
    return max(record.length, keys.prefix_length(keys.marks_in(record.key)))


def _shared_bytes(a: Drawn, b: Drawn) -> int:
    if a.key != b.key:
        return keys.prefix_length(keys.shared_marks(a.key, b.key))
    length = min(_length(a), _length(b))
    if a.is_mergeable and b.is_mergeable:  # then the whole request is saved, and not just its text
        return length + _REQUEST_BYTES
    return length
