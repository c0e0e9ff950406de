"""Holds a replica in Ray Data's actor pool. An actor's one call lasts as long as its replica."""

import asyncio
import gc
import os
import uuid
from dataclasses import dataclass
from typing import Any, cast

import ray
import uvloop

from batchgen.engines.processes import guard_group
from batchgen.pool.context import Context
from batchgen.pool.metrics import export_metrics
from batchgen.pool.placement import Placement
from batchgen.pool.spanning import engine_for
from batchgen.replica.replica import Replica
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler.scheduler import Scheduler
from batchgen.state.documents import Scope
from batchgen.state.output import Output


@dataclass(frozen=True)
class Setup:
    """Readers and replicas are given this."""

    context: Context
    scheduler: Any  # an actor handle
    scope: Scope
    lease: int
    model_revision: str | None
    placement: Placement


class _Remote:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Any:
        async def call(*arguments: Any) -> Any:
            try:
                return await getattr(self._actor, name).remote(*arguments)
            except ray.exceptions.RayActorError:
                # The lost reply may have held a task. A restart makes the scheduler free it.
                os._exit(1)

        return call


def remote_scheduler(actor: Any) -> Scheduler:
    """Lets the scheduler's actor be awaited as the scheduler itself would be."""
    return cast(Scheduler, _Remote(actor))


class ReplicaActor:
    def __init__(self, setup: Setup) -> None:
        setup.context.enter()
        self._setup = setup
        self._has_run = False
        if os.getpgrp() == os.getpid():  # as Ray starts its workers
            guard_group(os.getpid())
        # Nearly all that a replica allocates is freed by counting; frequent sweeps only cost time.
        gc.set_threshold(50_000)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A later call is one that was meant for an actor which never found room."""
        if not self._has_run:
            self._has_run = True
            uvloop.run(self._run())
        return batch

    async def _run(self) -> None:
        setup, runtime = self._setup, ray.get_runtime_context()
        job = setup.context.job
        identity = ReplicaStatus(
            uuid.uuid4().hex[:8],
            ray.util.get_node_ip_address(),
            os.getpid(),
            setup.placement.gpus,
            [str(gpu) for gpu in ray.get_gpu_ids()],
        )
        replica = Replica(
            job,
            Output.open(job.output),
            setup.scope,
            remote_scheduler(setup.scheduler),
            lambda: engine_for(setup.context, setup.model_revision, setup.placement),
            identity,
            runtime.get_node_id(),
        )
        exporting = asyncio.create_task(export_metrics(job.name, lambda: replica.report().status))
        await replica.run(runtime.get_actor_id(), runtime.current_actor, setup.lease)
        exporting.cancel()
        if replica.is_superseded:  # its driver is frozen, and will not free the GPUs
            ray.kill(runtime.current_actor, no_restart=True)
