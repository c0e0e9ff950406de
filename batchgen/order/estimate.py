"""Estimates from a sample how much of what windows would compute is shared between them."""

import itertools
from collections.abc import Iterator

from batchgen.order import keys
from batchgen.order.draws import Drawn, Sample

# A request costs about as much as this much text, however short it is.
_REQUEST_BYTES = 320
# Texts may start alike by chance for this long.
_CHANCE_BYTES = 256


def estimate_saving(sample: Sample) -> float:
    """Returns the share of the work with windows that ordering the whole job would remove.

    A stretch of text that three sampled records have is common, and is counted as it stands. One
    that two have stands for many that the sample missed, since a sample holds few of all pairs.
    """
    drawn = sorted(sample.drawn)
    rate = len(drawn) / sample.records
    rare = rare_pairs = common = common_saved = 0.0
    for length, holders in _stretches(drawn):
        windows = len({one.window for one in holders})
        is_shared = windows > 1 and length > _CHANCE_BYTES
        if len(holders) > 2 and windows > 1:
            holding = min(sample.windows, windows / rate)
            common += length * holding
            common_saved += length * max(0, holding - 1) * is_shared
        else:
            rare += length * windows / rate
            rare_pairs += length * is_shared / rate**2
    # In groups of g, there are (g - 1) / 2 pairs for each record, and (g - 1) / g is saved.
    rare_saved = rare * 2 * rare_pairs / (2 * rare_pairs + rare) if rare_pairs else 0
    return round((rare_saved + common_saved) / (rare + common), 2)


def _stretches(drawn: list[Drawn]) -> Iterator[tuple[int, list[Drawn]]]:
    """Yields the length of each edge of the requests' prefix tree, with the requests under it."""
    shared = [0, *itertools.starmap(_shared_bytes, itertools.pairwise(drawn)), 0]
    forks = [(0, 0)]  # those on the path to the current request: a depth, and its first request
    for at, one in enumerate(drawn):
        yield _length(one) + _REQUEST_BYTES - max(shared[at], shared[at + 1]), [one]
        first, depth = at, shared[at + 1]
        while forks[-1][0] > depth:
            fork_depth, first = forks.pop()
            yield fork_depth - max(forks[-1][0], depth), drawn[first : at + 1]
        if forks[-1][0] < depth:
            forks.append((depth, first))


def _length(one: Drawn) -> int:
    return max(one.length, keys.bytes_under(keys.marks_in(one.key)))


def _shared_bytes(a: Drawn, b: Drawn) -> int:
    if a.key == b.key:
        return min(_length(a), _length(b)) + _REQUEST_BYTES * (a.is_merged and b.is_merged)
    return keys.bytes_under(keys.shared_marks(a.key, b.key))
