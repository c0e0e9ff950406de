"""Spaces out a run's writes, and makes them on a thread so that slow storage holds up nothing."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Periodic(ThreadPoolExecutor):
    """A young run is watched closely. A long one must not fill a versioned bucket with versions."""

    def __init__(self, shortest_s: float, longest_s: float) -> None:
        super().__init__(1)
        self._shortest_s, self._longest_s = shortest_s, longest_s
        self._began = self._turned_at = time.monotonic()
        self.latest: Future[None] | None = None

    @property
    def interval_s(self) -> float:
        return min(self._longest_s, max(self._shortest_s, (time.monotonic() - self._began) / 10))

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._turned_at

    @property
    def is_due(self) -> bool:
        return self.waited_s >= self.interval_s and not (self.latest and not self.latest.done())

    def take_turn(self, write: Callable[[], None] | None) -> None:
        self._turned_at = time.monotonic()
        if write:
            self.latest = self.submit(write)
