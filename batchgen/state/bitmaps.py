"""Stores a set of rows as a compressed bitmap."""

import zlib
from typing import Any

import numpy as np


def packed(rows: Any) -> bytes:
    """Returns the bitmap of these row positions. The same rows always give the same bytes."""
    positions = np.asarray(rows, np.int64)
    if not positions.size:
        return b""
    bits = np.zeros(positions.max() + 1, bool)
    bits[positions] = True
    return zlib.compress(np.packbits(bits).tobytes())


def positions_in(bitmap: bytes) -> Any:
    bits = np.unpackbits(np.frombuffer(unpacked(bitmap), np.uint8))
    return np.flatnonzero(bits)


def flags_of(bitmap: bytes, count: int) -> Any:
    """Returns, for each of `count` positions, whether it is in the set."""
    flags = np.zeros(count, bool)
    flags[positions_in(bitmap)] = True
    return flags


def positions_not_in(bitmap: bytes, count: int) -> Any:
    """Returns the first `count` positions that are not in the set."""
    taken = positions_in(bitmap)
    candidates = np.arange(count + len(taken))
    return np.setdiff1d(candidates, taken)[:count]


def unpacked(bitmap: bytes) -> bytes:
    return zlib.decompress(bitmap) if bitmap else b""
