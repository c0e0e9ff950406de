"""Starts an engine, warms it up, watches it, and builds a new one when it dies."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from batchgen.engines.base import Engine, EngineDied
from batchgen.errors import BatchgenError
from batchgen.replica.attempt import Attempts
from batchgen.replica.budget import Budget
from batchgen.replica.health import Health
from batchgen.replica.limits import Pacer
from batchgen.replica.meter import Meter
from batchgen.replica.sender import Sender
from batchgen.spec.job import Job

# Enough to search the largest batch for a few killers, with no answer in between.
MOST_RESTARTS_WITHOUT_ANSWER = 20
MOST_FAILED_STARTS = 3

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        job: Job,
        build: Callable[[], Engine],
        sender: Sender,
        pacer: Pacer,
        budget: Budget,
    ) -> None:
        self._job, self._build = job, build
        self._sender, self._pacer, self._budget = sender, pacer, budget
        self._has_answered = False
        self._failed_starts = 0
        self.restarts_without_answer = 0  # its owner resets this when a record finishes
        self.restarts = 0
        self.state = "loading the model" if not job.engine.base_url else "connecting"
        self.meter = Meter()
        self.loaded = asyncio.Event()
        self.first_request_at: float | None = None

    async def run(self) -> None:
        """Runs until it is cancelled, or the engine is past saving."""
        while True:
            try:
                await self._live()
            except EngineDied as death:
                log.warning("Restarting the engine: %s", death)
                self._count(death)

    async def _live(self) -> None:
        self._failed_starts += 1
        engine = await asyncio.to_thread(self._build)  # its imports are slow
        health = Health(engine, self._job, self._pacer, self._budget)
        watchdog = None
        try:
            await engine.start()
            self.loaded.set()
            if not self.restarts:
                self.state = "waiting for input"
            kind = await self._sender.first_kind()
            self.state = "waiting for the engine to answer"
            await health.warm_up(kind, first=not self._has_answered)
            self._has_answered, self._failed_starts, self.state = True, 0, "running"
            self.first_request_at = self.first_request_at or time.time()
            watchdog = asyncio.create_task(self._watch(engine, health))
            attempts = Attempts(engine, self._job, health, self._pacer, self._budget)
            await self._sender.serve(engine, attempts)
        finally:
            self.state = "restarting the engine"
            if watchdog:
                watchdog.cancel()
            await health.close()
            with suppress(Exception):
                await asyncio.wait_for(engine.stop(), 60)

    def _count(self, death: EngineDied) -> None:
        if self._failed_starts >= (MOST_FAILED_STARTS if self._has_answered else 2):
            raise BatchgenError(f"The engine does not start. {death}") from None
        if self.restarts_without_answer >= MOST_RESTARTS_WITHOUT_ANSWER:
            raise BatchgenError(
                f"The engine died {self.restarts_without_answer + 1} times with no record "
                f"answered in between. {death}"
            ) from None
        self.restarts += 1
        self.restarts_without_answer += 1

    async def _watch(self, engine: Engine, health: Health) -> None:
        stall_s = self._job.retry.stall_timeout_s
        progress, moved_at = engine.progress(), time.monotonic()
        self.meter.restart()
        try:
            while True:
                await asyncio.sleep(min(0.25, stall_s / 4))
                self._sender.tick()
                # A limit on the rate holds requests back, so the engine's queue shows nothing.
                queued = None if self._pacer.is_on else engine.queued()
                self.meter.look(queued, self._sender.has_room)
                if engine.progress() != progress:
                    self._sender.note_progress()
                if engine.progress() != progress or not self._sender.in_flight:
                    progress, moved_at = engine.progress(), time.monotonic()
                if time.monotonic() - max(moved_at, health.answered_at) < stall_s:
                    continue
                if progress is not None and not self._pacer.is_on:
                    raise EngineDied(f"It processed no token for {stall_s:g} s.")
                # Where tokens cannot be seen, silence may be one long answer.
                if not self._job.engine.request_timeout_s:
                    await health.confirm()
        except Exception as error:
            self._sender.fail(error)
