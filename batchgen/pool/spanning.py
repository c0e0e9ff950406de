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
from batchgen.pool.placement import Placement, Resources
from batchgen.records import Request
from batchgen.replica.health import as_protocol_error

_RESERVE_POLL_S = 5
# How long to wait for the single GPUs, once the whole stages have been given up.
_EXCHANGE_TIMEOUT_S = 20
_LOAD_POLL_S = 0.25
_STOP_TIMEOUT_S = 10


def engine_for(context: Context, revision: str | None, placement: Placement) -> Engine:
    config = EngineConfig(context.job, revision, placement.spans_nodes)
    if config.spans_nodes:
        return SpanningEngine(config, context, placement)
    return build_engine(config)


def _fetch_model(context: Context) -> None:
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
    """Holds the real engine, as an actor. It returns errors, so that Ray does not wrap them."""

    async def start(self, context: Context, config: EngineConfig) -> Exception | None:
        context.enter()
        try:
            self._engine = await asyncio.to_thread(build_engine, config)
            await self._engine.start()
        except Exception as error:
            if type(error) in (EngineDied, TryAgain):
                return error
            return Failure.of(error).error()  # which can be pickled
        return None

    async def send(self, request: Request) -> JsonObject | Exception:
        try:
            return await self._engine.send(request)
        except Exception as error:
            return as_protocol_error(error)

    async def load(self) -> _Load:
        engine = self._engine
        return _Load(
            capacity=engine.capacity(),
            progress=engine.progress(),
            queued=engine.queued(),
            cache_tokens=engine.cache_tokens(),
            recomputed_tokens=engine.recomputed_tokens(),
        )

    async def stop(self) -> None:
        await self._engine.stop()


class SpanningEngine(Engine):
    def __init__(self, config: EngineConfig, context: Context, placement: Placement) -> None:
        super().__init__(config)
        self._context = context
        self._placement = placement
        self._host: Any = None
        self._polling: asyncio.Task[None] | None = None

    async def reserve(self) -> list[str]:
        """vLLM takes one GPU from each bundle, so Ray could split a stage across nodes.

        Whole stages are therefore reserved first, and then exchanged for their single GPUs.
        """
        gpus_per_stage = int(self._placement.gpus) // self.config.engine.pipeline_parallel_size
        while True:
            # Ray frees a group when this process ends.
            whole_stages = self._request_stages(gpus_per_stage)
            self._group = whole_stages
            while not await asyncio.to_thread(whole_stages.wait, _RESERVE_POLL_S):
                pass
            table = ray.util.placement_group_table(whole_stages)
            self._nodes = list(table["bundles_to_node_id"].values())
            self._group = self._request_single_gpus(gpus_per_stage)
            ray.util.remove_placement_group(whole_stages)
            if await asyncio.to_thread(self._group.wait, _EXCHANGE_TIMEOUT_S):
                return self._nodes
            ray.util.remove_placement_group(self._group)  # another replica took one meanwhile

    def _request_stages(self, gpus_per_stage: int) -> Any:
        """Returns a placement group with a bundle for each stage."""
        stages = self.config.engine.pipeline_parallel_size
        bundle: Resources = {"GPU": gpus_per_stage}
        for name, amount in self._placement.resources.items():
            if name.startswith("accelerator"):
                bundle[name] = amount
        selector = cluster.away_from(self._placement.unfit)
        selectors = [selector] * stages if selector else None
        return ray.util.placement_group([bundle] * stages, bundle_label_selector=selectors)

    def _request_single_gpus(self, gpus_per_stage: int) -> Any:
        """Returns a placement group with a bundle for each GPU, pinned to its stage's node."""
        selectors = []
        for node in self._nodes:
            selectors += [{cluster.NODE_LABEL: node} for _ in range(gpus_per_stage)]
        bundles: list[Resources] = [{"GPU": 1}] * len(selectors)
        return ray.util.placement_group(bundles, bundle_label_selector=selectors)

    async def start(self) -> None:
        fetches = [
            cluster.submit(
                _fetch_model, self._context, num_cpus=0, scheduling_strategy=cluster.on_node(node)
            )
            for node in set(self._nodes)
        ]
        for fetch in fetches:
            await asyncio.to_thread(cluster.result, fetch)
        beside_first_gpu = PlacementGroupSchedulingStrategy(
            self._group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
        )
        host = ray.remote(_Host).options(
            num_cpus=0,
            max_concurrency=cluster.MAX_ACTOR_CONCURRENCY,
            scheduling_strategy=beside_first_gpu,
            runtime_env=cluster.ENGINE_ENVIRONMENT,
        )
        self._host = host.remote()
        await self._call("start", self._context, self.config)
        self._load: _Load = await self._call("load")
        self._polling = asyncio.create_task(self._poll_load())

    async def send(self, request: Request) -> JsonObject:
        response: JsonObject = await self._call("send", request)
        return response

    async def stop(self) -> None:
        if self._polling:
            self._polling.cancel()
        try:
            if self._host:
                with suppress(EngineDied, TimeoutError):
                    await asyncio.wait_for(self._call("stop"), _STOP_TIMEOUT_S)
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

    async def _poll_load(self) -> None:
        with suppress(EngineDied):
            while True:
                await asyncio.sleep(_LOAD_POLL_S)
                self._load = await self._call("load")

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            value = await getattr(self._host, method).remote(*args)
        except ray.exceptions.RayError as error:
            raise EngineDied(f"A node of this replica was lost. {describe(error)}") from None
        if isinstance(value, Exception):
            raise value
        return value
