"""Measures a replica's bottleneck, by sampling what it is waiting for a few times a second."""

import time
from collections.abc import Callable

from batchgen.results.summary import Cause

# A replica's Python code can use one core. Above this share of one, that is the bottleneck.
_BUSY_CPU = 0.8
_MIN_SPAN_S = 1e-6


class Meter:
    def __init__(self) -> None:
        self.seconds: dict[Cause, float] = {}
        self.next_task_awaits: Cause = "reading"
        self.runs_program: Callable[[], bool] = lambda: False
        self.restart()

    def restart(self) -> None:
        """Begins the next span now, so that the time until now is not counted."""
        self._began_at = time.monotonic()
        self._cpu_at_start_s = time.process_time()

    def sample(self, queued: int | None, lacks_requests: bool) -> None:
        """Puts the time since the last sample down to one cause.

        `queued` requests wait inside the engine, if that is known. `lacks_requests` says that the
        engine would take more requests than the replica has.
        """
        span_s = max(_MIN_SPAN_S, time.monotonic() - self._began_at)
        cpu_share = (time.process_time() - self._cpu_at_start_s) / span_s
        cause = self._bottleneck(queued, lacks_requests, cpu_share)
        self.seconds[cause] = round(self.seconds.get(cause, 0) + span_s, 3)
        self.restart()

    def _bottleneck(self, queued: int | None, lacks_requests: bool, cpu_share: float) -> Cause:
        if queued:
            return "engine"
        if lacks_requests:
            return "program" if self.runs_program() else self.next_task_awaits
        # With requests to send and none waiting in the engine, they are held up on the way to it.
        if queued == 0 or cpu_share > _BUSY_CPU:
            return "host_cpu"
        return "engine"
