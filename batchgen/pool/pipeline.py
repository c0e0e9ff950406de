"""Runs one pass of a job: its readers and merges on Ray Data, and its tasks on a pool."""

import gc
import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pool import autoscaler, cluster
from batchgen.pool.actor import JobVisit
from batchgen.pool.context import Context
from batchgen.pool.execution import Execution, rows_of
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.pools import Pools
from batchgen.prepare.steps import run_step
from batchgen.run.runner import SAVE_S, Work
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.documents import Scope
from batchgen.state.output import Output
from batchgen.state.preparation import Step
from batchgen.state.spending import Spending


@dataclass(frozen=True)
class _Reading:
    """Readers and merges are given this."""

    context: Context
    dispatcher: Any  # an actor handle
    run: str
    scope: Scope
    replicas: int
    reads_only: bool

    def tell(self, method: str, *arguments: Any) -> Any:
        """Calls the run's scheduler, and returns a reference to the reply."""
        return self.dispatcher.call.remote(self.run, method, *arguments)


class RayPipeline:
    def __init__(
        self, pools: Pools, pool_spec: PoolSpec, work: Work, *, reads_here: bool = False
    ) -> None:
        """With `reads_here`, the job is this process's own, and too small to repay a Ray task."""
        self._own_job = work.job if reads_here else None
        self._threads: list[threading.Thread] = []
        self._pools, self._keep_warm_s = pools, work.job.engine.keep_warm_s
        self._pool, run = pools.attach(pool_spec, None if work.expects_tasks else len(work.tasks))
        self._placement = placement = self._pool.spec.placement
        open_run(self._pool.dispatcher, run, work, placement.replicas, placement.room)
        self._reading = _Reading(
            pool_spec.context,
            self._pool.dispatcher,
            run,
            work.scope,
            placement.replicas,
            work.reads_only,
        )
        self._visit = JobVisit(pool_spec.context, work.scope, work.lease, not pools.is_warm)
        self._readers: list[Execution] = []
        self._node_watch: NodeWatch | None = None  # once replicas have been asked for

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for readers in self._readers:
            threading.Thread(target=readers.stop, daemon=True).start()
        self._pools.detach(self._pool, self._reading.run, self._keep_warm_s)

    def start_replicas(self) -> None:
        if not self._node_watch:
            self._pools.invite(self._pool, self._reading.run, self._visit)
            self._node_watch = NodeWatch(self._placement, autoscaler.outlook)

    def prepare(self, steps: list[Step]) -> None:
        if self._own_job:
            given = self._own_job, steps, self._reading
            self._threads.append(threading.Thread(target=_run_steps, args=given, daemon=True))
            self._threads[-1].start()
            return
        if not any(node.get("CPU") for node in cluster.live_nodes().values()):
            self.start_replicas()  # only their nodes will have CPUs
        done = rows_of([pickle.dumps(step) for step in steps]).map_batches(
            prepare_step,
            fn_args=(self._reading,),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=0.5,
        )
        self._readers.append(Execution(done))

    def close_input(self) -> None:
        self._reading.tell("close_input")

    def updates(self) -> Iterator[StatusUpdate]:
        """Ends if nothing runs, and the driver starts nothing on hearing the last update."""
        running = True
        while running or self._is_running():
            running = self._is_running()
            try:
                if draining := cluster.draining_nodes():
                    self._reading.tell("drain", draining)
                if self._node_watch:
                    self._node_watch.check()
                update: StatusUpdate = ray.get(self._reading.tell("next_update"))
            except ray.exceptions.RayError as error:
                raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
            if update.no_replica_starts and self._pools.stop_sharing(self._pool):
                update.failure = None
                yield update
                return  # the driver makes another pass over what is left
            for execution in self._executions():
                if execution.error and not update.failure:
                    update.failure = Failure(f"The pipeline failed. {describe(execution.error)}")
            if self._placement.resources:
                update.waiting_for = f"waiting for a replica to start with {self._placement.wanted}"
            yield update

    def stop(self) -> Spending | None:
        spent: Spending | None = None
        with suppress(ray.exceptions.RayError):
            spent = ray.get(self._reading.tell("stop", SAVE_S), timeout=SAVE_S + 0.2)
        return spent

    def _executions(self) -> list[Execution]:
        replicas = self._pool.execution if self._node_watch else None
        return [*self._readers, *filter(None, [replicas])]

    def _is_running(self) -> bool:
        is_reading = any(thread.is_alive() for thread in self._threads)
        return is_reading or any(execution.is_running for execution in self._executions())


def open_run(dispatcher: Any, run: str, work: Work, replicas: int, room: int | None = None) -> None:
    stall_s, rules = work.job.retry.stall_timeout_s, work.start_rules(room and min(room, replicas))
    dispatcher.open.remote(
        run, work.tasks, work.expects_tasks, replicas, stall_s, spent=work.spent, rules=rules
    )


def prepare_step(batch: Any, reading: _Reading) -> dict[str, Any]:
    """Runs a step, and gives its manifests to the scheduler window by window."""
    job = reading.context.enter()
    gc.set_threshold(50_000)  # a window is many objects and no cycles
    _run_steps(job, [pickle.loads(batch["item"][0].as_py())], reading)
    return {"item": [""]}


def _run_steps(job: Job, steps: list[Step], reading: _Reading) -> None:
    try:
        output = Output.open(job.output)
        for step in steps:
            for manifest in run_step(job, output, reading.scope, step, reading.replicas):
                if not ray.get(reading.tell("add_manifest", manifest, reading.reads_only)):
                    return
    except Exception as error:
        with suppress(ray.exceptions.RayError):  # the run is over already
            ray.get(reading.tell("fail", Failure.of(error)))
