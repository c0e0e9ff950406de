"""Runs readers, merges and the pool of replicas on Ray Data, beside the scheduler's actor."""

import gc
import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pool import autoscaler, cluster
from batchgen.pool.actor import ReplicaActor, Setup
from batchgen.pool.context import Context
from batchgen.pool.execution import Execution, configure_ray_data
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.placement import Placement
from batchgen.prepare.steps import run_step
from batchgen.run.runner import Work
from batchgen.scheduler.messages import StatusUpdate
from batchgen.scheduler.scheduler import Scheduler
from batchgen.state.output import Output
from batchgen.state.preparation import Step
from batchgen.state.spending import Spending

# Ray Jobs allows 3 s between SIGTERM and SIGKILL.
_SAVE_S = 2.0
_ENDING_S = 60.0


class RayPipeline:
    def __init__(self, context: Context, work: Work, placement: Placement) -> None:
        if not work.expects_tasks:
            placement = replace(placement, replicas=min(placement.replicas, len(work.tasks)))
        configure_ray_data()
        self._scheduler = start_scheduler(work, placement.replicas, placement.room)
        self._setup = Setup(
            context, self._scheduler, work.scope, work.lease, work.model_revision, placement
        )
        self._executions: list[Execution] = []
        self._node_watch: NodeWatch | None = None  # once replicas have been asked for
        self._ending = threading.Thread(target=self._shut_down, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The summary must be written within Ray Jobs' 3 s too, so nothing waits for this.
        self._ending.start()

    def wait_until_gone(self) -> None:
        self._ending.join(_ENDING_S)

    def start_replicas(self) -> None:
        """Ray Data keeps asking for an actor while a row waits, so a node may join at any time."""
        if self._node_watch:
            return
        placement = self._setup.placement
        self._node_watch = NodeWatch(placement, autoscaler.outlook)
        pool = _rows([""] * placement.replicas).map_batches(
            ReplicaActor,
            fn_constructor_args=(self._setup,),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(
                size=placement.replicas, max_tasks_in_flight_per_actor=1
            ),
            **cluster.reservation(placement),
        )
        self._executions.append(Execution(pool))

    def prepare(self, steps: list[Step]) -> None:
        if not any(node.get("CPU") for node in cluster.live_nodes().values()):
            self.start_replicas()  # only their nodes will have CPUs
        rows = _rows([pickle.dumps(step) for step in steps])
        done = rows.map_batches(
            prepare_step, fn_args=(self._setup,), batch_size=1, batch_format="pyarrow", num_cpus=0.5
        )
        self._executions.append(Execution(done))

    def close_input(self) -> None:
        self._scheduler.close_input.remote()

    def updates(self) -> Iterator[StatusUpdate]:
        """Ends if nothing runs, and the driver starts nothing on hearing the last update."""
        placement, running = self._setup.placement, True
        while running or self._is_running():
            running = self._is_running()
            try:
                if draining := cluster.draining_nodes():
                    self._scheduler.drain.remote(draining)
                if self._node_watch:
                    self._node_watch.check()
                update: StatusUpdate = ray.get(self._scheduler.next_update.remote())
            except ray.exceptions.RayError as error:
                raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
            for execution in self._executions:
                if execution.error and not update.failure:
                    update.failure = Failure(f"The pipeline failed. {describe(execution.error)}")
            if placement.resources:
                update.waiting_for = f"waiting for a replica to start with {placement.wanted}"
            yield update

    def stop(self) -> Spending | None:
        spent: Spending | None = None
        with suppress(ray.exceptions.RayError):
            spent = ray.get(self._scheduler.stop.remote(_SAVE_S), timeout=_SAVE_S + 0.2)
        return spent

    def _is_running(self) -> bool:
        return any(execution.is_running for execution in self._executions)

    def _shut_down(self) -> None:
        for execution in self._executions:
            execution.stop()
        ray.kill(self._scheduler)


def start_scheduler(work: Work, replicas: int, room: int | None = None) -> Any:
    options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": cluster.on_node()}
    # Ray would otherwise record every call, which costs more than serving it.
    actor = ray.remote(Scheduler).options(**options, enable_task_events=False)
    stall_s, rules = work.job.retry.stall_timeout_s, work.start_rules(room and min(room, replicas))
    return actor.remote(
        work.tasks,
        work.expects_tasks,
        replicas,
        stall_s,
        cluster.restart_actor,
        spent=work.spent,
        rules=rules,
    )


def _rows(values: list[Any]) -> Any:
    return ray.data.from_items(values, override_num_blocks=len(values))


def prepare_step(batch: Any, setup: Setup) -> dict[str, Any]:
    """Runs a step, and gives its manifests to the scheduler window by window."""
    setup.context.enter()
    gc.set_threshold(50_000)  # a window is many objects and no cycles
    job, replicas = setup.context.job, setup.placement.replicas
    step = pickle.loads(batch["item"][0].as_py())
    try:
        for manifest in run_step(job, Output.open(job.output), setup.scope, step, replicas):
            if not ray.get(setup.scheduler.add_manifest.remote(manifest)):
                break
    except Exception as error:
        with suppress(ray.exceptions.RayError):  # the run is over already
            ray.get(setup.scheduler.fail.remote(Failure.of(error)))
    return {"item": [""]}
