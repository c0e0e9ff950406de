"""Holds a replica in Ray Data's actor pool. An actor's one call lasts as long as its replica."""

import asyncio
import gc
import os
from dataclasses import dataclass
from typing import Any, cast

import ray
import uvloop

from batchgen.pool.context import Context
from batchgen.pool.metrics import export_metrics
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.spanning import engine_for
from batchgen.processes import guard_group
from batchgen.replica.replica import Replica, scheduler_of
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler.dispatcher import Dispatcher
from batchgen.state.documents import Scope
from batchgen.state.output import Output

# Nearly all that a replica allocates is freed by reference counting, so frequent garbage
# collections would only cost time.
_GC_THRESHOLD = 50_000


class _RemoteDispatcher:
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


def remote_dispatcher(actor: Any) -> Dispatcher:
    """Lets the dispatcher's actor be awaited as the dispatcher itself would be."""
    return cast(Dispatcher, _RemoteDispatcher(actor))


class ReplicaActor:
    def __init__(self, pool_spec: PoolSpec, dispatcher: Any) -> None:
        pool_spec.context.enter()
        self._pool_spec = pool_spec
        self._dispatcher = dispatcher
        self._has_run = False
        if os.getpgrp() == os.getpid():  # Ray starts each worker as a process group's leader
            guard_group(os.getpid())
        gc.set_threshold(_GC_THRESHOLD)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The first call runs the replica. A later one was for an actor that never started."""
        if not self._has_run:
            self._has_run = True
            uvloop.run(self._run())
        return batch

    async def _run(self) -> None:
        pool_spec = self._pool_spec
        runtime = ray.get_runtime_context()
        identity = ReplicaStatus(
            id=runtime.get_actor_id(),
            node=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            gpus=pool_spec.placement.gpus,
            gpu_ids=[str(gpu) for gpu in ray.get_gpu_ids()],
        )
        replica = Replica(
            remote_dispatcher(self._dispatcher),
            lambda: engine_for(pool_spec.context, pool_spec.revision, pool_spec.placement),
            identity,
            runtime.get_node_id(),
        )
        await replica.run()


@dataclass(frozen=True)
class JobVisit:
    """Has a replica work on a run, with that job's own storage and credentials."""

    context: Context
    scope: Scope
    lease: int
    owns_pool: bool  # the run's driver is the pool's owner too

    async def __call__(self, replica: Replica, run: str) -> None:
        job = self.context.join()
        actor = ray.get_runtime_context().current_actor
        output = await asyncio.to_thread(Output.open, job.output)
        worker = replica.worker(job, output, self.scope, scheduler_of(replica.dispatcher, run))
        exporting = asyncio.create_task(export_metrics(job.name, lambda: worker.report().status))
        try:
            await worker.run(replica.slot, actor, self.lease)
        finally:
            exporting.cancel()
        if worker.is_superseded and self.owns_pool:
            # A newer run took over because the driver is frozen, so it will not free the GPUs.
            ray.kill(actor, no_restart=True)
