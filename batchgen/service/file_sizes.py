"""Keeps the size of each team's files in memory."""

import threading
from collections import Counter


class FileSizes:
    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}  # by the file's id
        self._totals: Counter[str] = Counter()  # by team
        self._lock = threading.Lock()

    def put(self, team: str, id_: str, size: int) -> None:
        """A result file may be written a second time."""
        with self._lock:
            self._totals[team] += size - self._sizes.get(id_, 0)
            self._sizes[id_] = size

    def delete(self, team: str, id_: str) -> None:
        with self._lock:
            self._totals[team] -= self._sizes.pop(id_, 0)

    def total(self, team: str) -> int:
        return self._totals[team]

    def teams(self) -> set[str]:
        with self._lock:
            return set(self._totals)
