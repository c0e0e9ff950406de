"""Holds a replica's engine, which outlives the jobs that use it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from batchgen.engines.base import Engine, EngineConfig, EngineDied, Misconfigured, TryAgain
from batchgen.errors import BatchgenError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import Request
from batchgen.replica.tenant_keys import for_tenant
from batchgen.replica.turns import Sharer, Turns
from batchgen.spec.job import Job

_STOPPING_S = 60

# Returns the next start's seed, or None to leave it to chance.
NextSeed = Callable[[], Awaitable[int | None]]


class EngineHost:
    def __init__(
        self, build: Callable[[], Engine], started: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._build, self._started = build, started
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self.engine: Engine | None = None
        self.turns = Turns()
        self.nodes: list[str] = []  # Ray's ids of those that the engine spans
        self.is_reserving = False
        self.starting_since: float | None = None
        self.last_death = ""
        self._has_started = False

    async def running_engine(self, next_seed: NextSeed) -> Engine:
        """Starts one if there is none. Jobs that ask at the same time share one start."""
        while self.engine is None:
            if self._starting is None or self._starting.done():
                self._starting = asyncio.create_task(self._start(next_seed))
            await asyncio.shield(self._starting)
        return self.engine

    def discard(self, engine: Engine, death: EngineDied) -> None:
        """Several jobs may each report the same death."""
        if engine is self.engine:
            self.engine, self.last_death = None, str(death)
            self._stopping = asyncio.create_task(_stop(engine))

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
        pending = filter(None, [self._starting, self._stopping])
        await asyncio.gather(*pending, return_exceptions=True)
        if self.engine:
            await _stop(self.engine)

    async def _start(self, next_seed: NextSeed) -> None:
        self.starting_since = None
        if self._stopping:
            await asyncio.shield(self._stopping)
        seed = await next_seed()
        self.starting_since = time.monotonic()
        engine = await asyncio.to_thread(self._build)  # its imports are slow
        # A user's engine may keep something of its own under that name.
        if seed is not None and isinstance(getattr(engine, "config", None), EngineConfig):
            engine.config = replace(engine.config, seed=seed)
        try:
            self.is_reserving, self.starting_since = True, None  # no part of the start
            self.nodes = await engine.reserve()
            self.is_reserving, self.starting_since = False, time.monotonic()
            await engine.start()
            if self._started:
                await self._started()
        except BaseException as error:
            self.is_reserving = False
            await _stop(engine)
            if self._has_started and _is_unexplained(error):
                raise TryAgain(describe(error)) from None
            raise
        self._has_started = True
        self.engine, self.starting_since = engine, None


class SharedEngine(Engine):
    """Gives one job its share of the host's engine, until that engine is discarded."""

    def __init__(self, host: EngineHost, engine: Engine, job: Job, sharer: Sharer) -> None:
        self._host, self.whole, self._sharer = host, engine, sharer
        self._job = job
        self._unstored = job.request.credentials

    def require_alive(self) -> None:
        if self._host.engine is not self.whole:
            raise EngineDied(self._host.last_death)

    async def send(self, request: Request) -> JsonObject:
        self.require_alive()
        if tenant := self._job.tenant:
            body = for_tenant(request.body, tenant, self._job.request.params)
            request = replace(request, body=body)
        if self._unstored:
            request = replace(request, body=request.body | self._unstored)
        try:
            return await self.whole.send(request)
        except Exception:
            self.require_alive()  # an engine that another job has stopped may raise anything
            raise

    def capacity(self) -> int:
        return self._host.turns.share_of(self._sharer, self.whole.capacity())

    def progress(self) -> int | None:
        return self.whole.progress()

    def queued(self) -> int | None:
        return self.whole.queued()


def _is_unexplained(error: BaseException) -> bool:
    """Judges a failed restart. Settings that have worked before are not what is wrong."""
    if isinstance(error, Misconfigured):
        return True
    is_known = isinstance(error, BatchgenError | EngineDied | TryAgain)
    return isinstance(error, Exception) and not is_known


async def _stop(engine: Engine) -> None:
    with suppress(Exception):
        await asyncio.wait_for(engine.stop(), _STOPPING_S)
