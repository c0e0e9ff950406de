"""Asks a server that runs already which model it serves."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

import aiohttp

from batchgen.engines.base import EngineConfig, Misconfigured
from batchgen.engines.openai import OpenAIEngine
from batchgen.records import InvalidRecord, Request
from batchgen.requests.base import PROBE_TEXT
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job

_LISTING_TIMEOUT_S = 5
_REPLY_TIMEOUT_S = 60
_MAX_PROBES = 2


async def listed_model(job: Job) -> str | None:
    """Returns the model that the server lists under the job's name, or None if it has no list."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with _connected(job) as engine, asyncio.timeout(_LISTING_TIMEOUT_S):
            cards = await engine.list_models()
            # vLLM's `root` is what it loaded, whatever name it answers to.
            loaded = {card["id"]: card.get("root") or card["id"] for card in cards}
            if not loaded:
                return None
            if job.model.name in loaded:
                return str(loaded[job.model.name])
            if len(loaded) == 1:  # a server with one model may answer to any name
                (only_model,) = loaded.values()
                return str(only_model)
            return "not listed"
    return None


async def replying_model(job: Job) -> str | None:
    """Returns the model that the server names in reply to a tiny request. Raises as `send` does."""
    async with _connected(job) as engine, asyncio.timeout(_REPLY_TIMEOUT_S):
        for probe in KINDS[job.request.task].probes({})[:_MAX_PROBES]:
            body = {"model": job.model.name} | probe | job.request.credentials
            with suppress(InvalidRecord):
                response = await engine.send(Request(job.request.task, body))
                model = response.get("model")
                return str(model) if model else None
    return None


async def embeds_or_chats(job: Job) -> Literal["embedding", "chat"]:
    """Returns the first that the server does. If it does neither, it raises as `send` does."""
    model = {"model": job.model.name}
    async with _connected(job) as engine, asyncio.timeout(_REPLY_TIMEOUT_S):
        with suppress(InvalidRecord, Misconfigured):
            if "data" in await engine.send(Request("embedding", model | {"input": PROBE_TEXT})):
                return "embedding"
        probe, *_ = KINDS[job.request.task].probes({})
        with suppress(InvalidRecord):  # it has the route, and minds only the probe
            await engine.send(Request(job.request.task, model | probe))
    return "chat"


@asynccontextmanager
async def _connected(job: Job) -> AsyncIterator[OpenAIEngine]:
    engine = OpenAIEngine(EngineConfig(job))
    try:
        await engine.start()
        yield engine
    finally:
        await engine.stop()
