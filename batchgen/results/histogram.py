"""Puts token counts in buckets that double: 0-1, 2-3, 4-7 and so on."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Bucket:
    low: int
    high: int
    records: int


def bucket_of(length: int) -> int:
    """Returns the number of the length's bucket. The first is 1."""
    return max(1, length.bit_length())


def buckets(counts: Counter[int]) -> list[Bucket]:
    """`counts` is by `bucket_of`. Empty buckets between the first and the last are returned too."""
    if not counts:
        return []
    histogram = []
    for number in range(min(counts), max(counts) + 1):
        low = 0 if number == 1 else 2 ** (number - 1)
        high = 2**number - 1
        histogram.append(Bucket(low, high, counts[number]))
    return histogram
