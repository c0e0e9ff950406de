"""Spaces out a run's writes, and makes them on a thread so that slow storage holds up nothing."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Periodic(ThreadPoolExecutor):
    """Writes often at first, while the run is being watched, and then less and less often.

    A long run must not fill a versioned bucket with versions.
    """

    def __init__(self, min_interval_s: float, max_interval_s: float) -> None:
        super().__init__(max_workers=1)
        self._min_interval_s = min_interval_s
        self._max_interval_s = max_interval_s
        self._began = time.monotonic()
        self._interval_began = self._began
        self.latest: Future[None] | None = None

    @property
    def interval_s(self) -> float:
        """Returns a tenth of the run's age, within the bounds."""
        age_s = time.monotonic() - self._began
        return min(self._max_interval_s, max(self._min_interval_s, age_s / 10))

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._interval_began

    @property
    def is_due(self) -> bool:
        is_writing = self.latest is not None and not self.latest.done()
        return self.waited_s >= self.interval_s and not is_writing

    def start_write(self, write: Callable[[], None]) -> None:
        self._interval_began = time.monotonic()
        self.latest = self.submit(write)

    def skip_write(self) -> None:
        """Begins the next interval, when there is nothing new to write."""
        self._interval_began = time.monotonic()
