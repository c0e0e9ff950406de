"""Holds the replicas of one engine key in a Ray Data actor pool, beside their dispatcher."""

import threading
import uuid
from dataclasses import replace
from typing import Any

import ray

from batchgen.pool import cluster
from batchgen.pool.actor import ReplicaActor
from batchgen.pool.execution import Execution, configure_ray_data, dataset_of
from batchgen.pool.interruptible import interruptible
from batchgen.pool.pool_spec import PoolSpec
from batchgen.scheduler.dispatcher import Dispatcher

_CLOSE_TIMEOUT_S = 1.0
# Idle replicas get this long to stop their engines, before they are killed.
_STOP_GRACE_S = 5.0


class Pool:
    def __init__(self, spec: PoolSpec, is_kept: bool) -> None:
        """In a pool that `is_kept`, idle replicas stay, so that it can take another run."""
        configure_ray_data(is_private=spec.context.is_private)
        self.spec = spec
        self.is_kept = is_kept
        self.dispatcher = start_dispatcher()
        self.runs: dict[str, str] = {}  # the job's name, by the run's id
        # One once replicas have been asked for, and another each time that the pool has grown.
        self.executions: list[Execution] = []
        self.warm_until = 0.0
        self.ending: threading.Thread | None = None  # once the pool has been released

    @property
    def is_lost(self) -> bool:
        return bool(self.executions) and not any(one.is_running for one in self.executions)

    @property
    def size(self) -> int:
        return self.spec.placement.replicas

    def add_run(self, job_name: str) -> str:
        """Returns the new run's id."""
        run = uuid.uuid4().hex
        self.runs[run] = job_name
        return run

    def close_run(self, run: str) -> bool:
        """Returns whether the pool has engines to keep. It waits for that only if it `is_kept`."""
        closing = self.dispatcher.close.remote(run)
        if not self.is_kept:
            return False
        try:
            return bool(ray.get(closing, timeout=_CLOSE_TIMEOUT_S))
        except ray.exceptions.GetTimeoutError:
            return bool(self.executions)
        except ray.exceptions.RayActorError:
            return False

    def start_replicas(self) -> None:
        self._add_replicas(self.size)

    def grow_to(self, size: int) -> None:
        added = size - self.size
        if added > 0:
            self.spec = replace(self.spec, placement=replace(self.spec.placement, replicas=size))
            self._add_replicas(added)

    @interruptible
    def _add_replicas(self, count: int) -> None:
        """Ray Data keeps asking for an actor while a row waits, so a node may join at any time."""
        rows = dataset_of([""] * count)
        replicas = rows.map_batches(
            ReplicaActor,
            fn_constructor_args=(self.spec, self.dispatcher),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=1),
            **cluster.reservation(self.spec.placement),
        )
        self.executions.append(Execution(replicas))

    def release(self, *, was_idle: bool) -> None:
        """Returns at once: a summary must be written within the 3 s that Ray Jobs allows."""

        def end() -> None:
            if self.executions:
                self.dispatcher.end.remote()
            for execution in self.executions:
                execution.stop(after_s=_STOP_GRACE_S if was_idle else 0)
            ray.kill(self.dispatcher)

        self.ending = threading.Thread(target=end, daemon=True)
        self.ending.start()


@interruptible
def start_dispatcher() -> Any:
    actor = ray.remote(Dispatcher).options(
        num_cpus=0,
        max_concurrency=cluster.MAX_ACTOR_CONCURRENCY,
        scheduling_strategy=cluster.on_node(),
        # Ray would otherwise record every call, which costs more than serving it.
        enable_task_events=False,
    )
    return actor.remote(cluster.restart_actor)
