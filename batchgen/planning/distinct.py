"""Sums the weights of distinct things in fixed memory, from those with the lowest hashes."""

import hashlib
from collections.abc import Sequence

import numpy as np

# The sum is exact for fewer things than this, and within about 1% beyond.
_KEPT = 1 << 15


def hash_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


class DistinctSum:
    def __init__(self, hashes: Sequence[int] = (), weights: Sequence[int] | int = 1) -> None:
        """Takes signed 64-bit hashes, and a weight for each or for all."""
        found = np.array(hashes, np.int64).view(np.uint64)
        self._keep(found, np.broadcast_to(np.array(weights, np.int64), found.shape))

    def add(self, other: "DistinctSum") -> None:
        self._keep(np.r_[self._hashes, other._hashes], np.r_[self._weights, other._weights])

    @property
    def total(self) -> float:
        seen = 1 if len(self._hashes) < _KEPT else float(self._hashes[-1]) / 2**64
        return float(self._weights.sum()) / seen

    def _keep(self, hashes: np.ndarray, weights: np.ndarray) -> None:
        distinct, at = np.unique(hashes, return_index=True)
        self._hashes, self._weights = distinct[:_KEPT].copy(), weights[at[:_KEPT]]
