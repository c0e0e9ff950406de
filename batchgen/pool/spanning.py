"""Runs a replica whose GPUs are on several nodes.

vLLM's Ray executor must run on one of those nodes, and a pool's actor may land anywhere. So the
actor reserves the GPUs, and runs the real engine in a second actor among them.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batchgen.engines import models
from batchgen.engines.base import Engine, EngineConfig, EngineDied, TryAgain
from batchgen.engines.registry import build_engine
from batchgen.errors import Failure, describe
from batchgen.jsontext import JsonObject
from batchgen.pool import cluster
from batchgen.pool.context import Context
from batchgen.pool.placement import Placement
from batchgen.records import Request
from batchgen.replica.health import as_protocol_error

_EXCHANGE_S = 20


def engine_for(context: Context, revision: str | None, placement: Placement) -> Engine:
    config = EngineConfig(context.job, revision, placement.spans_nodes)
    return (
        SpanningEngine(config, context, placement) if config.spans_nodes else build_engine(config)
    )


def _fetch(context: Context) -> None:
    """Each of vLLM's workers reads the model from its own node's disk."""
    context.enter()
    job = context.job
    for name in (job.model.name, *job.model.adapters.values()):
        models.local_copy(name, job)


class _Load(NamedTuple):
    capacity: int
    progress: int | None
    queued: int | None
    cache_tokens: int | None
    recomputed_tokens: int


class _Host:
    """Errors go back as values, so that Ray does not wrap them."""

    async def start(self, context: Context, config: EngineConfig) -> Exception | None:
        context.enter()
        try:
            self._engine = await asyncio.to_thread(build_engine, config)
            await self._engine.start()
        except Exception as error:
            return error if type(error) in (EngineDied, TryAgain) else Failure.of(error).error()
        return None

    async def send(self, request: Request) -> JsonObject | Exception:
        try:
            return await self._engine.send(request)
        except Exception as error:
            return as_protocol_error(error)

    async def load(self) -> _Load:
        engine = self._engine
        return _Load(
            engine.capacity(),
            engine.progress(),
            engine.queued(),
            engine.cache_tokens(),
            engine.recomputed_tokens(),
        )

    async def stop(self) -> None:
        await self._engine.stop()


class SpanningEngine(Engine):
    def __init__(self, config: EngineConfig, context: Context, placement: Placement) -> None:
        super().__init__(config)
        self._context, self._placement = context, placement
        self._host: Any = None
        self._following: asyncio.Task[None] | None = None

    async def reserve(self) -> list[str]:
        """vLLM takes one GPU from each bundle, so Ray could split a stage across nodes.

        Whole stages are therefore reserved first, and then exchanged for their single GPUs.
        """
        stages = self.config.engine.pipeline_parallel_size
        size = int(self._placement.gpus) // stages
        kind = {k: v for k, v in self._placement.resources.items() if k.startswith("accelerator")}
        away = cluster.away_from(self._placement.unfit)
        while True:
            # Ray frees a group when this process ends.
            self._group = whole = ray.util.placement_group(
                [{"GPU": size, **kind}] * stages, bundle_label_selector=away and [away] * stages
            )
            while not await asyncio.to_thread(whole.wait, 5):
                pass
            self._nodes = list(ray.util.placement_group_table(whole)["bundles_to_node_id"].values())
            pins = [{cluster.NODE_LABEL: node} for node in self._nodes for _ in range(size)]
            self._group = ray.util.placement_group(
                [{"GPU": 1}] * len(pins), bundle_label_selector=pins
            )
            ray.util.remove_placement_group(whole)
            if await asyncio.to_thread(self._group.wait, _EXCHANGE_S):
                return self._nodes
            ray.util.remove_placement_group(self._group)  # another replica took one meanwhile

    async def start(self) -> None:
        fetches = [
            cluster.submit(
                _fetch, self._context, num_cpus=0, scheduling_strategy=cluster.on_node(node)
            )
            for node in set(self._nodes)
        ]
        for fetch in fetches:
            await asyncio.to_thread(cluster.result, fetch)
        among = PlacementGroupSchedulingStrategy(self._group, 0, True)
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": among}
        self._host = (
            ray.remote(_Host).options(**options, runtime_env=cluster.ENGINE_ENVIRONMENT).remote()
        )
        await self._call("start", self._context, self.config)
        self._load: _Load = await self._call("load")
        self._following = asyncio.create_task(self._follow())

    async def send(self, request: Request) -> JsonObject:
        response: JsonObject = await self._call("send", request)
        return response

    async def stop(self) -> None:
        if self._following:
            self._following.cancel()
        try:
            if self._host:
                with suppress(EngineDied, TimeoutError):
                    await asyncio.wait_for(self._call("stop"), 10)
                ray.kill(self._host)
        finally:
            ray.util.remove_placement_group(self._group)

    def capacity(self) -> int:
        return self._load.capacity

    def progress(self) -> int | None:
        return self._load.progress

    def queued(self) -> int | None:
        return self._load.queued

    def cache_tokens(self) -> int | None:
        return self._load.cache_tokens

    def recomputed_tokens(self) -> int:
        return self._load.recomputed_tokens

    async def _follow(self) -> None:
        with suppress(EngineDied):
            while True:
                await asyncio.sleep(0.25)
                self._load = await self._call("load")

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            value = await getattr(self._host, method).remote(*args)
        except ray.exceptions.RayError as error:
            raise EngineDied(f"A node of this replica was lost. {describe(error)}") from None
        if isinstance(value, Exception):
            raise value
        return value
