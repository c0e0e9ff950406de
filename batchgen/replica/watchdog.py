"""Polls an engine a few times a second, and declares it dead if it has stalled."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from batchgen.engines.base import Engine, EngineDied
from batchgen.replica.active_job import ActiveJob

_POLL_INTERVAL_S = 0.25
_MIN_POLLS_PER_STALL = 4


class Watchdog:
    def __init__(self, engine: Engine, wake: Callable[[], None]) -> None:
        """It calls `wake` when a poll is due, so that `check` is called."""
        self._engine = engine
        self._wake = wake
        self._progress = engine.progress()
        self._recomputed = engine.recomputed_tokens()
        self._polled_at = time.monotonic()
        self._moved_at = self._polled_at  # when it last made progress, or had nothing to do
        self._is_due = True
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._wake()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def check(self, jobs: list[ActiveJob]) -> None:
        """Raises EngineDied if a job has seen the engine die, or it has stalled."""
        for job in jobs:
            if job.death:
                raise job.death
        if self._is_due:
            self._is_due = False
            intervals = [job.stall_timeout_s / _MIN_POLLS_PER_STALL for job in jobs]
            interval_s = min([_POLL_INTERVAL_S, *intervals])
            self._timer = asyncio.get_running_loop().call_later(interval_s, self._ring)
            self._poll(jobs)

    def _ring(self) -> None:
        self._is_due = True
        self._wake()

    def _poll(self, jobs: list[ActiveJob]) -> None:
        now = time.monotonic()
        progress = self._engine.progress()
        recomputed = self._engine.recomputed_tokens()
        queued = self._engine.queued()
        steps = None
        if progress is not None:
            steps = abs(progress - (self._progress or 0))
        for job in jobs:
            job.observe(now - self._polled_at, steps, recomputed - self._recomputed, queued)
        self._polled_at = now
        self._progress = progress
        self._recomputed = recomputed

        busy = [job for job in jobs if job.queue.in_flight]
        if steps or not busy:
            self._moved_at = now
            return
        # The most patient job decides, so that none can have another's engine restarted.
        most_patient = max(busy, key=lambda job: job.stall_timeout_s)
        answered_at = max(job.health.answered_at for job in jobs)
        silent_s = now - max(self._moved_at, answered_at)
        if silent_s < most_patient.stall_timeout_s:
            return
        if progress is not None:
            raise EngineDied(f"It processed no token for {most_patient.stall_timeout_s:g} s.")
        most_patient.check_health()  # where tokens cannot be seen, silence may be one long answer
