"""Asks a server that runs already which model it serves."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from batchgen.engines.base import EngineConfig
from batchgen.engines.openai import OpenAIEngine
from batchgen.records import InvalidRecord, Request
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job

_LISTING_S, _REPLY_S = 5, 60


async def listed_model(job: Job) -> str | None:
    """Returns what its list of models has for the job's, or None if it gives no list."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with _connected(job) as engine, asyncio.timeout(_LISTING_S):
            # vLLM's `root` is what it loaded, whatever name it answers to.
            cards = {
                card["id"]: card.get("root") or card["id"] for card in await engine.list_models()
            }
            only = next(iter(cards.values())) if len(cards) == 1 else "not listed"
            return str(cards.get(job.model.name, only)) if cards else None
    return None


async def replying_model(job: Job) -> str | None:
    """Returns the name in its reply to a tiny request. Raises as an engine does."""
    async with _connected(job) as engine, asyncio.timeout(_REPLY_S):
        for probe in KINDS[job.request.task].probes({})[:2]:
            body = {"model": job.model.name} | probe | job.request.credentials
            with suppress(InvalidRecord):
                named = (await engine.send(Request(job.request.task, body))).get("model")
                return str(named) if named else None
    return None


@asynccontextmanager
async def _connected(job: Job) -> AsyncIterator[OpenAIEngine]:
    engine = OpenAIEngine(EngineConfig(job))
    try:
        await engine.start()
        yield engine
    finally:
        await engine.stop()
