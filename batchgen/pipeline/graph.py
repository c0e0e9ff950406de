"""Runs the readers and the pool of replicas on Ray Data, beside the scheduler's actor."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pipeline import cluster
from batchgen.pipeline.actor import ReplicaActor, Setup
from batchgen.pipeline.context import Context
from batchgen.pipeline.execution import Execution, configure_ray_data
from batchgen.pipeline.placement import Placement
from batchgen.prepare.tasks import prepare_group
from batchgen.run.runner import Work
from batchgen.scheduler.messages import StatusUpdate
from batchgen.scheduler.scheduler import Scheduler
from batchgen.state.ledger import OpenGroup
from batchgen.state.output import Output

# Ray Jobs allows 3 s between SIGTERM and SIGKILL.
_SAVE_S = 2.0
# Arrow reads this as it loads. Its own allocator keeps megabytes for each thread that has used it.
_REPLICA_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system"}


@contextmanager
def run_pipeline(
    context: Context, work: Work, placement: Placement
) -> Iterator[Iterator[StatusUpdate]]:
    if not work.groups:
        placement = replace(placement, replicas=min(placement.replicas, len(work.tasks)))
    scheduler = start_scheduler(work, placement.replicas)
    setup = Setup(context, scheduler, work.scope, work.lease, work.model_revision, placement)
    execution = Execution(_dataset(setup, work.groups))
    try:
        yield _updates(scheduler, execution, placement)
    finally:
        with suppress(ray.exceptions.RayError):
            ray.get(scheduler.stop.remote(_SAVE_S), timeout=_SAVE_S + 0.2)
        # The summary must be written within those 3 s too, so nothing waits for this.
        threading.Thread(target=_shut_down, args=(execution, scheduler), daemon=True).start()


def start_scheduler(work: Work, replicas: int) -> Any:
    options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": cluster.on_node()}
    # Ray would otherwise record every call, which costs more than serving it.
    actor = ray.remote(Scheduler).options(**options, enable_task_events=False)
    stall_s = work.job.retry.stall_timeout_s
    return actor.remote(work.tasks, len(work.groups), replicas, stall_s, cluster.restart_actor)


def _updates(scheduler: Any, execution: Execution, placement: Placement) -> Iterator[StatusUpdate]:
    running = True
    while running:
        running = execution.is_running
        try:
            update: StatusUpdate = ray.get(scheduler.next_update.remote())
        except ray.exceptions.RayError as error:
            raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
        if execution.error and not update.failure:
            update.failure = Failure(f"The pipeline failed. {describe(execution.error)}")
        if placement.resources:
            update.waiting_for = f"waiting for a replica to start with {placement.wanted}"
        yield update


def _shut_down(execution: Execution, scheduler: Any) -> None:
    execution.stop()
    ray.kill(scheduler)


def _dataset(setup: Setup, groups: list[OpenGroup]) -> Any:
    """Has a row for each replica, and one for each group of files that is still to be read.

    Ray Data keeps asking for an actor while a row waits for one, so a node may join at any time.
    """
    configure_ray_data()
    replicas = setup.placement.replicas
    pool = _rows([""] * replicas).map_batches(
        ReplicaActor,
        fn_constructor_args=(setup,),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=replicas, max_tasks_in_flight_per_actor=1),
        runtime_env={"env_vars": _REPLICA_ENVIRONMENT},
        **cluster.reservation(setup.placement),
    )
    if not groups:
        return pool
    encoded = _rows([msgspec.json.encode(group).decode() for group in groups])
    return pool.union(encoded.map_batches(read_group, fn_args=(setup,), batch_size=1, num_cpus=0.5))


def _rows(values: list[str]) -> Any:
    return ray.data.from_items(values, override_num_blocks=len(values))


def read_group(batch: dict[str, Any], setup: Setup) -> dict[str, Any]:
    """Stores a group's tasks, and gives them to the scheduler window by window."""
    setup.context.enter()
    gc.set_threshold(50_000)  # a window is many objects and no cycles
    job, replicas = setup.context.job, setup.placement.replicas
    group = msgspec.json.decode(str(batch["item"][0]), type=OpenGroup)
    try:
        for manifest in prepare_group(job, Output.open(job.output), setup.scope, group, replicas):
            if not ray.get(setup.scheduler.add_manifest.remote(manifest)):
                break
    except Exception as error:
        with suppress(ray.exceptions.RayError):  # the run is over already
            ray.get(setup.scheduler.fail.remote(Failure.of(error)))
    return {"item": [""]}
