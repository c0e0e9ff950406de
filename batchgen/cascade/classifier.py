"""Learns the main model's labels from embeddings, by kernel ridge regression."""

import numpy as np

# These two did well on public tables with 4 to 77 labels.
_KERNEL_SHARPNESS = 2.0
_RIDGE = 0.1


class Classifier:
    def __init__(self, vectors: np.ndarray, labels: np.ndarray) -> None:
        """Takes a vector for each training record, and the index of its label."""
        self.dimensions = vectors.shape[1]
        # Some models put all texts close together. Seen from their centre, they are far apart.
        self._centre = _unit_length(vectors).mean(axis=0)
        self._known = self._centred(vectors)
        self._labels, columns = np.unique(labels, return_inverse=True)
        targets = np.eye(len(self._labels))[columns]
        regularised = self._kernel(self._known) + _RIDGE * np.eye(len(vectors))
        self._weights = np.linalg.solve(regularised, targets).astype(np.float32)

    def guess(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each vector's label, and its lead over the next best as the score."""
        votes = self._kernel(self._centred(vectors)) @ self._weights
        ranked = np.sort(votes, axis=1)
        runner_up = ranked[:, -2] if len(self._labels) > 1 else 0
        return self._labels[votes.argmax(axis=1)], ranked[:, -1] - runner_up

    def _centred(self, vectors: np.ndarray) -> np.ndarray:
        return _unit_length(_unit_length(vectors) - self._centre)

    def _kernel(self, vectors: np.ndarray) -> np.ndarray:
        cosines = vectors @ self._known.T
        return np.asarray(np.exp(_KERNEL_SHARPNESS * (cosines - 1)))


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(np.float32).tiny), np.float32)
