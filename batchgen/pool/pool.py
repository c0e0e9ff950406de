"""Holds the replicas of one engine key in a Ray Data actor pool, beside their dispatcher."""

import threading
import uuid
from contextlib import suppress
from typing import Any

import ray

from batchgen.pool import cluster
from batchgen.pool.actor import ReplicaActor
from batchgen.pool.execution import Execution, configure_ray_data, rows_of
from batchgen.pool.pool_spec import PoolSpec
from batchgen.scheduler.dispatcher import Dispatcher

_ASKING_S = 1.0
_STOPPING_S = 5.0


class Pool:
    def __init__(self, spec: PoolSpec, is_kept: bool) -> None:
        """Only a pool that `is_kept` takes another run, since only its idle replicas stay."""
        configure_ray_data(is_private=spec.context.is_private)
        self.spec, self.is_kept = spec, is_kept
        self.dispatcher = start_dispatcher()
        self.runs: dict[str, str] = {}  # each with its job's name
        self.execution: Execution | None = None  # once replicas have been asked for
        self.warm_until = 0.0
        self.ending: threading.Thread | None = None

    @property
    def is_lost(self) -> bool:
        return bool(self.execution and not self.execution.is_running)

    def add_run(self, name: str) -> str:
        self.runs[run := uuid.uuid4().hex] = name
        return run

    def close_run(self, run: str) -> bool:
        """Returns whether the pool has engines to keep. Only then does it wait for anything."""
        closing = self.dispatcher.close.remote(run)
        with suppress(ray.exceptions.RayActorError):
            try:
                return self.is_kept and bool(ray.get(closing, timeout=_ASKING_S))
            except ray.exceptions.GetTimeoutError:
                return self.execution is not None
        return False

    def start_replicas(self) -> None:
        """Ray Data keeps asking for an actor while a row waits, so a node may join at any time."""
        placement = self.spec.placement
        replicas = rows_of([""] * placement.replicas).map_batches(
            ReplicaActor,
            fn_constructor_args=(self.spec, self.dispatcher),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(
                size=placement.replicas, max_tasks_in_flight_per_actor=1
            ),
            **cluster.reservation(placement),
        )
        self.execution = Execution(replicas)

    def release(self, *, was_idle: bool) -> None:
        """Returns at once: a summary must be written within the 3 s that Ray Jobs allows."""

        def end() -> None:
            if self.execution:
                self.dispatcher.end.remote()
                self.execution.stop(after_s=_STOPPING_S * was_idle)
            ray.kill(self.dispatcher)

        self.ending = threading.Thread(target=end, daemon=True)
        self.ending.start()


def start_dispatcher() -> Any:
    options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": cluster.on_node()}
    # Ray would otherwise record every call, which costs more than serving it.
    actor = ray.remote(Dispatcher).options(**options, enable_task_events=False)
    return actor.remote(cluster.restart_actor)
