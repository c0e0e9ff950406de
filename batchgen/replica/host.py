"""Starts and stops a replica's engine, which outlives the jobs that use it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from batchgen.engines.base import Engine, EngineConfig, EngineDied, Misconfigured, TryAgain
from batchgen.errors import BatchgenError, describe
from batchgen.replica.pacing import backoff

# For a start that fails on the network, or on memory that another process has yet to free.
MAX_START_TRIES = 4
FIRST_START_BACKOFF_S = 5.0
_STOP_TIMEOUT_S = 60

# Returns the next start's seed, or None to leave it to chance.
NextSeed = Callable[[], Awaitable[int | None]]

log = logging.getLogger(__name__)


class EngineHost:
    def __init__(
        self, build: Callable[[], Engine], on_started: Callable[[], Awaitable[None]]
    ) -> None:
        self._build = build
        self._on_started = on_started
        self._has_started = False
        self._built: Engine | None = None  # even if its start fails
        self.engine: Engine | None = None  # while it runs
        self.nodes: list[str] = []  # Ray's ids of those that the engine spans
        self.is_reserving = False  # it is waiting for those nodes
        self.starting_since: float | None = None
        self.start_took_s = 0.0
        # When the newest request that got an answer was sent, by any job.
        self.latest_answered_send = 0.0

    async def start(self, next_seed: NextSeed) -> Engine:
        tries = 1
        while True:
            try:
                seed = await next_seed()
                self.engine = await self._start_once(seed)
            except TryAgain as error:
                if tries == MAX_START_TRIES:
                    raise BatchgenError(f"The engine does not start. {error}") from None
                log.warning("Starting the engine again in a moment: %s", error)
                await self.stop()
                await asyncio.sleep(backoff(tries, FIRST_START_BACKOFF_S))
                tries += 1
            else:
                return self.engine

    async def stop(self) -> None:
        """Also frees what a failed start has left."""
        engine = self._built
        self._built = None
        self.engine = None
        self.latest_answered_send = 0.0
        if engine:
            stopping = asyncio.ensure_future(_stop(engine))
            try:
                await asyncio.shield(stopping)
            finally:
                await stopping  # even a replica that is ending must leave no process behind

    async def _start_once(self, seed: int | None) -> Engine:
        began = time.monotonic()
        self.starting_since = began
        try:
            engine = await asyncio.to_thread(self._build)  # its imports are slow
            self._built = engine
            # A user's engine may have no `config`, or keep something else under that name.
            if seed is not None and isinstance(getattr(engine, "config", None), EngineConfig):
                engine.config = replace(engine.config, seed=seed)
            await self._reserve(engine)
            await engine.start()
            await self._on_started()
        except Exception as error:
            if self._has_started and _is_transient_on_restart(error):
                raise TryAgain(describe(error)) from None
            raise
        finally:
            self.starting_since = None
        self._has_started = True
        self.start_took_s = time.monotonic() - began
        return engine

    async def _reserve(self, engine: Engine) -> None:
        """Waiting for nodes is no part of the start."""
        self.is_reserving = True
        self.starting_since = None
        try:
            self.nodes = await engine.reserve()
        finally:
            self.is_reserving = False
        self.starting_since = time.monotonic()


async def _stop(engine: Engine) -> None:
    with suppress(Exception):
        await asyncio.wait_for(engine.stop(), _STOP_TIMEOUT_S)


def _is_transient_on_restart(error: Exception) -> bool:
    """The settings have worked before, so an unknown error, or one that blames them, may pass."""
    if isinstance(error, Misconfigured):
        return True
    return not isinstance(error, BatchgenError | EngineDied | TryAgain)
