"""Warms the engine up for one job, watches it, and has it built anew when it dies."""

import asyncio
import logging
import math
import time

from batchgen.engines.base import Engine, EngineDied, TryAgain
from batchgen.errors import BatchgenError, Failure, LimitError, UsageError
from batchgen.replica.attempt import Attempts
from batchgen.replica.budget import Budget
from batchgen.replica.health import Health
from batchgen.replica.host import EngineHost, NextSeed, SharedEngine
from batchgen.replica.limits import Pacer, backoff
from batchgen.replica.meter import Meter
from batchgen.replica.recent_errors import RecentErrors
from batchgen.replica.sender import Sender
from batchgen.spec.job import Job

# Enough to search the largest batch for a few killers, with no answer in between.
MOST_RESTARTS_WITHOUT_ANSWER = 20
MOST_FAILED_STARTS = 3
# For a start that fails on the network, or on memory that another process has yet to free.
MAX_START_TRIES = 4
FIRST_START_BACKOFF_S = 5.0
WAITING_FOR_GPUS = "waiting for GPUs on several nodes"

log = logging.getLogger(__name__)


class EngineUnusable(Exception):
    """This replica's engine does not start, or keeps dying. Other replicas' may well work."""

    def __init__(self, cause: Exception) -> None:
        self.failure = Failure.of(cause)


class _Replaced(EngineDied):
    """The engine died of another job's requests, while this one had none in flight."""


class Supervisor:
    def __init__(
        self,
        job: Job,
        host: EngineHost,
        sender: Sender,
        pacer: Pacer,
        budget: Budget,
        next_seed: NextSeed,
    ) -> None:
        self._next_seed = next_seed
        self._job, self._host = job, host
        self._sender, self._pacer, self._budget = sender, pacer, budget
        self._has_answered = False
        self._failed_starts = 0
        self.restarts_without_answer = 0  # its owner resets this when a record finishes
        self.restarts = self.recomputed_tokens = 0
        self._state = "loading the model" if not job.engine.base_url else "connecting"
        self.meter, self.errors = Meter(), RecentErrors()
        self.loaded = asyncio.Event()
        self.first_request_at: float | None = None
        self._is_starting = False

    @property
    def starting_s(self) -> float | None:
        since = self._host.starting_since if self._is_starting else None
        return since and time.monotonic() - since

    @property
    def state(self) -> str:
        return WAITING_FOR_GPUS if self._host.is_reserving else self._state

    async def run(self, pause_s: float) -> None:
        """Runs until it is cancelled, or the engine is past saving."""
        if pause_s:
            first, self._state = self._state, "idle after a failed start"
            await (asyncio.sleep(pause_s) if pause_s < math.inf else asyncio.Future())
            self._state = first
        while True:
            try:
                await self._live()
            except _Replaced:
                pass
            except EngineDied as death:
                log.warning("Restarting the engine: %s", death)
                self._count(death)
            except (UsageError, LimitError):
                raise
            except Exception as error:
                if self._failed_starts:
                    raise EngineUnusable(error) from None
                raise

    async def _live(self) -> None:
        self._failed_starts += 1
        await self._running_engine()
        self.loaded.set()
        if not self.restarts:
            self._state = "waiting for input"
        samples = await self._sender.first_requests()
        self._state = "waiting for another job"
        await self._host.turns.until_free(self._sender)
        engine = SharedEngine(self._host, await self._running_engine(), self._job, self._sender)
        health, watchdog = Health(engine, self._job, self._pacer, self._budget), None
        try:
            self._state = "waiting for the engine to answer"
            await health.warm_up(samples, first=not self._has_answered)
            self._has_answered, self._failed_starts, self._state = True, 0, "running"
            self.first_request_at = self.first_request_at or time.time()
            watchdog = asyncio.create_task(self._watch(engine, health))
            attempts = Attempts(engine, self._job, health, self._pacer, self._budget, self.errors)
            await self._sender.serve(engine, attempts)
        except EngineDied as death:
            self._host.discard(engine.whole, death)
            raise
        finally:
            self._state = "restarting the engine"
            if watchdog:
                watchdog.cancel()
            await health.close()

    async def _running_engine(self) -> Engine:
        tries = 0
        while True:
            tries += 1
            self._is_starting = True
            try:
                engine = await self._host.running_engine(self._next_seed)
            except TryAgain as error:
                self._is_starting = False
                if tries == MAX_START_TRIES:
                    raise BatchgenError(f"The engine does not start. {error}") from None
                log.warning("Starting the engine again in a moment: %s", error)
                await asyncio.sleep(backoff(tries, FIRST_START_BACKOFF_S))
            else:
                self._is_starting = False
                return engine

    def _count(self, death: EngineDied) -> None:
        if self._failed_starts >= (MOST_FAILED_STARTS if self._has_answered else 2):
            raise EngineUnusable(BatchgenError(f"The engine does not start. {death}"))
        if self.restarts_without_answer >= MOST_RESTARTS_WITHOUT_ANSWER:
            message = f"The engine died {self.restarts_without_answer + 1} times"
            raise EngineUnusable(
                BatchgenError(f"{message} with no record answered in between. {death}")
            )
        self.restarts += 1
        self.restarts_without_answer += 1

    async def _watch(self, engine: SharedEngine, health: Health) -> None:
        stall_s = self._job.retry.stall_timeout_s
        progress, moved_at = engine.progress(), time.monotonic()
        self.meter.restart()
        try:
            while True:
                looked_at, recomputed = time.monotonic(), engine.whole.recomputed_tokens()
                await asyncio.sleep(min(0.25, stall_s / 4))
                if self._sender.in_flight:
                    self.recomputed_tokens += engine.whole.recomputed_tokens() - recomputed
                    if progress is not None:
                        steps = (engine.progress() or 0) - progress
                        self._sender.rates.progressed(time.monotonic() - looked_at, abs(steps))
                if not self._sender.in_flight and self._host.engine is not engine.whole:
                    raise _Replaced
                engine.require_alive()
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
