"""Measures what a replica is waiting for, by looking a few times a second."""

import time
from collections.abc import Callable

from batchgen.results.summary import Cause

# A replica's Python code can use one core. Above this share of one, it is taken to be the limit.
_BUSY_CPU = 0.8


def cause_of_moment(queued: int | None, lacks: Cause | None, cpu: float) -> Cause:
    """`queued` requests wait inside the engine, and `lacks` is why there are no more to send."""
    if queued:
        return "engine"
    if lacks:
        return lacks
    # With requests to send and none waiting in the engine, they are held up on the way to it.
    return "host_cpu" if queued == 0 or cpu > _BUSY_CPU else "engine"


class Meter:
    def __init__(self) -> None:
        self.seconds: dict[Cause, float] = {}
        self.intake: Cause = "reading"  # what the next task is waiting for
        self.runs_program: Callable[[], bool] = lambda: False
        self.restart()

    def restart(self) -> None:
        """The time before an engine is ready is put down to nothing."""
        self._at, self._cpu_at = time.monotonic(), time.process_time()

    def look(self, queued: int | None, has_room: bool) -> None:
        """`has_room` says that the engine would take more requests than the replica holds."""
        span = max(1e-6, time.monotonic() - self._at)
        cpu = (time.process_time() - self._cpu_at) / span
        lacks = "program" if self.runs_program() else self.intake
        cause = cause_of_moment(queued, lacks if has_room else None, cpu)
        self.seconds[cause] = round(self.seconds.get(cause, 0) + span, 3)
        self.restart()
