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
from batchgen.pool.execution import Execution, dataset_of
from batchgen.pool.growth import GrowthWatch
from batchgen.pool.interruptible import interruptible
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.pools import Pools
from batchgen.prepare.work_items import run_work_item
from batchgen.run.runner import SAVE_S, Work
from batchgen.scheduler.messages import StatusUpdate
from batchgen.spec.job import Job
from batchgen.state.documents import Scope
from batchgen.state.output import Output
from batchgen.state.preparation import WorkItem
from batchgen.state.spending import Spending

# A window is many objects and no cycles, so frequent garbage collections would only cost time.
_GC_THRESHOLD = 50_000
_READER_CPUS = 0.5
# The scheduler waits `SAVE_S` for the replicas, and its reply then has to arrive.
_STOP_TIMEOUT_S = SAVE_S + 0.2


@dataclass(frozen=True)
class _RunHandle:
    """Holds what the driver, a reader or a merge needs to reach a run's scheduler and storage."""

    context: Context
    dispatcher: Any  # an actor handle
    run: str
    scope: Scope
    replicas: int
    reads_only: bool

    def call_scheduler(self, method: str, *arguments: Any) -> Any:
        """Returns at once, with Ray's reference to the reply."""
        return self.dispatcher.call.remote(self.run, method, *arguments)


class RayPipeline:
    def __init__(
        self, pools: Pools, pool_spec: PoolSpec, work: Work, *, reads_here: bool = False
    ) -> None:
        """With `reads_here`, the input is too small to repay a Ray task, and a thread reads it."""
        self._pools = pools
        self._job = work.job
        self._reads_here = reads_here
        max_replicas = None if work.expects_tasks else len(work.tasks)
        self._pool, run = pools.attach(pool_spec, max_replicas)
        placement = self._pool.spec.placement
        self._placement = placement
        open_run(self._pool.dispatcher, run, work, placement.replicas, placement.room)
        self._handle = _RunHandle(
            context=pool_spec.context,
            dispatcher=self._pool.dispatcher,
            run=run,
            scope=work.scope,
            replicas=placement.replicas,
            reads_only=work.reads_only,
        )
        self._visit = JobVisit(
            pool_spec.context, work.scope, work.lease, owns_pool=not pools.is_warm
        )
        self._readers: list[Execution] = []
        self._reader_threads: list[threading.Thread] = []
        self._node_watch: NodeWatch | None = None  # once replicas have been asked for
        self._growth_watch = GrowthWatch(placement, cluster.live_nodes, cluster.free_resources)
        self._pool_size = placement.replicas  # as the run's scheduler knows it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for readers in self._readers:
            threading.Thread(target=readers.stop, daemon=True).start()
        self._pools.detach(self._pool, self._handle.run, self._job.engine.keep_warm_s)

    def start_replicas(self) -> None:
        if not self._node_watch:
            self._pools.invite(self._pool, self._handle.run, self._visit)
            self._node_watch = NodeWatch(self._placement, autoscaler.status)

    def prepare(self, items: list[WorkItem]) -> None:
        if self._reads_here:
            thread = threading.Thread(
                target=_run_work_items, args=(self._job, items, self._handle), daemon=True
            )
            self._reader_threads.append(thread)
            thread.start()
            return
        if not any(node.get("CPU") for node in cluster.live_nodes().values()):
            self.start_replicas()  # only their nodes will have CPUs for the readers
        self._start_readers(items)

    @interruptible
    def _start_readers(self, items: list[WorkItem]) -> None:
        pickled_items = dataset_of([pickle.dumps(item) for item in items])
        readers = pickled_items.map_batches(
            prepare_step,
            fn_args=(self._handle,),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=_READER_CPUS,
        )
        self._readers.append(Execution(readers))

    def close_input(self) -> None:
        self._handle.call_scheduler("close_input")

    def updates(self) -> Iterator[StatusUpdate]:
        """Once nothing runs, yields a last update, and ends unless the driver then starts work."""
        was_running = True
        while was_running or self._is_running():
            was_running = self._is_running()
            update = self._next_update()
            if update.no_replica_starts and self._pools.stop_sharing(self._pool):
                update.failure = None
                yield update
                return  # the driver makes another pass over what is left, with whole GPUs
            for execution in self._executions():
                if execution.error and not update.failure:
                    update.failure = Failure(f"The pipeline failed. {describe(execution.error)}")
            if self._node_watch and not update.failure:
                self._grow_onto_new_nodes(update)
            if self._placement.resources:
                update.waiting_for = (
                    f"waiting for a replica to start with {self._placement.resources_text}"
                )
            yield update

    def stop(self) -> Spending | None:
        spent: Spending | None = None
        with suppress(ray.exceptions.RayError):
            spent = ray.get(self._handle.call_scheduler("stop", SAVE_S), timeout=_STOP_TIMEOUT_S)
        return spent

    def _next_update(self) -> StatusUpdate:
        try:
            if draining := cluster.draining_nodes():
                self._handle.call_scheduler("drain", draining)
            if self._node_watch:
                self._node_watch.check()
            update: StatusUpdate = ray.get(self._handle.call_scheduler("next_update"))
        except ray.exceptions.RayError as error:
            raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
        return update

    def _grow_onto_new_nodes(self, update: StatusUpdate) -> None:
        running = len(update.replicas)
        size = self._growth_watch.wanted_size(self._pool.size, running, update.open_tasks)
        if size > self._pool_size:
            self._pool_size = size
            self._handle.call_scheduler("grow", size)
            self._pools.grow(self._pool, size)

    def _executions(self) -> list[Execution]:
        """The pool's replicas count only once this run has asked for them."""
        executions = list(self._readers)
        if self._node_watch:
            executions += self._pool.executions
        return executions

    def _is_running(self) -> bool:
        is_reading = any(thread.is_alive() for thread in self._reader_threads)
        return is_reading or any(execution.is_running for execution in self._executions())


def open_run(dispatcher: Any, run: str, work: Work, replicas: int, room: int | None = None) -> None:
    """Has the dispatcher make the run's scheduler. `room` is that of the pool's placement."""
    expected_replicas = None if room is None else min(room, replicas)
    dispatcher.open.remote(
        run,
        work.tasks,
        work.expects_tasks,
        replicas,
        work.job.retry.stall_timeout_s,
        spent=work.spent,
        rules=work.start_rules(expected_replicas),
    )


def prepare_step(batch: Any, handle: _RunHandle) -> dict[str, Any]:
    """Is a reader's or a merge's Ray Data task. The batch's one row says what it has to do."""
    job = handle.context.enter()
    gc.set_threshold(_GC_THRESHOLD)
    item = pickle.loads(batch["item"][0].as_py())
    _run_work_items(job, [item], handle)
    return {"item": [""]}


def _run_work_items(job: Job, items: list[WorkItem], handle: _RunHandle) -> None:
    """Gives their manifests to the scheduler window by window, and a failure too."""
    try:
        output = Output.open(job.output)
        for item in items:
            for manifest in run_work_item(job, output, handle.scope, item, handle.replicas):
                adding = handle.call_scheduler("add_manifest", manifest, handle.reads_only)
                wants_more = ray.get(adding)
                if not wants_more:
                    return
    except Exception as error:
        with suppress(ray.exceptions.RayError):  # the run is over already
            ray.get(handle.call_scheduler("fail", Failure.of(error)))
