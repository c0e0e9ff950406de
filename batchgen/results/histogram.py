"""Puts token counts in buckets that double: 0-1, 2-3, 4-7 and so on."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Bucket:
    low: int
    high: int
    records: int


def bucket_of(length: int) -> int:
    return max(1, length.bit_length())


def buckets(counts: Counter[int]) -> list[Bucket]:
    return [
        Bucket(0 if bits == 1 else 1 << (bits - 1), (1 << bits) - 1, counts[bits])
        for bits in range(min(counts, default=1), max(counts, default=0) + 1)
    ]
