"""Sums the weights of distinct things in fixed memory, from those with the lowest hashes."""

import hashlib
from collections.abc import Sequence

import numpy as np

# The sum is exact for fewer things than this, and within about 1% beyond.
_MAX_HASHES = 1 << 15


def hash_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


class DistinctSum:
    def __init__(self, hashes: Sequence[int] = (), weights: Sequence[int] | int = 1) -> None:
        """Takes signed 64-bit hashes, and a weight for each or for all."""
        unsigned = np.array(hashes, np.int64).view(np.uint64)
        weight_of_each = np.broadcast_to(np.array(weights, np.int64), unsigned.shape)
        self._keep_lowest(unsigned, weight_of_each)

    def add(self, other: "DistinctSum") -> None:
        hashes = np.concatenate([self._hashes, other._hashes])
        weights = np.concatenate([self._weights, other._weights])
        self._keep_lowest(hashes, weights)

    @property
    def total(self) -> float:
        kept_weight = float(self._weights.sum())
        if len(self._hashes) < _MAX_HASHES:
            return kept_weight
        # Hashes are spread evenly, so the highest that is kept shows what share of all are kept.
        kept_share = float(self._hashes[-1]) / 2**64
        return kept_weight / kept_share

    def _keep_lowest(self, hashes: np.ndarray, weights: np.ndarray) -> None:
        distinct, positions = np.unique(hashes, return_index=True)
        self._hashes = distinct[:_MAX_HASHES].copy()  # a view would keep the whole array alive
        self._weights = weights[positions[:_MAX_HASHES]]
