"""The Ray Data pipeline: prepare, then the engine pool. Only task descriptors flow through it."""

import gc
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pipeline import cluster
from batchgen.pipeline.actor import Replica, Setup
from batchgen.pipeline.board import Board
from batchgen.pipeline.context import Context
from batchgen.pipeline.dispatch import bundle
from batchgen.pipeline.placement import Placement
from batchgen.prepare.tasks import prepare_group
from batchgen.run.runner import StatusUpdate, Work
from batchgen.state.documents import TaskRef
from batchgen.state.ledger import OpenGroup
from batchgen.state.output import Output

# Calls are cheap: their tasks wait on the board, for whichever replica is first to have room.
_CALLS_PER_REPLICA = 4
_STORED_BUNDLES_PER_ITEM = 256
_NEWS_INTERVAL_S = 0.2
# Ray Jobs allows 3 s between SIGTERM and SIGKILL.
_SAVE_S = 2.0
# Arrow reads this as it loads. Its own allocator keeps megabytes for each thread that has used it.
_REPLICA_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system"}


class _Item(msgspec.Struct):
    """One unit of work for the first stage."""

    bundles: list[list[TaskRef]] = []
    group: OpenGroup | None = None


@contextmanager
def run_pipeline(
    context: Context, work: Work, placement: Placement
) -> Iterator[Iterator[StatusUpdate]]:
    options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": cluster.on_node()}
    board = ray.remote(Board).options(**options).remote(len(work.tasks))
    if not work.groups:
        placement = replace(placement, replicas=min(placement.replicas, len(work.tasks)))
    dataset = _build(
        Setup(context, board, work.scope, work.lease, work.model_revision, placement), work
    )
    errors: list[BaseException] = []

    def execute() -> None:
        try:
            for _ in dataset.iter_internal_ref_bundles():
                pass
        except BaseException as error:
            errors.append(error)

    def follow() -> Iterator[StatusUpdate]:
        running = True
        while running:
            running = thread.is_alive()
            try:
                news: StatusUpdate = ray.get(board.news.remote())
            except ray.exceptions.RayError as error:
                raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
            if errors and not news.failure:
                news.failure = Failure(f"The pipeline failed. {describe(errors[0])}")
            if placement.resources:
                news.waiting_for = f"waiting for a replica to start with {placement.wanted}"
            yield news
            time.sleep(_NEWS_INTERVAL_S)

    thread = threading.Thread(target=execute, daemon=True)
    thread.start()
    try:
        yield follow()
    finally:
        with suppress(ray.exceptions.RayError):
            ray.get(board.stop.remote(_SAVE_S), timeout=_SAVE_S + 0.2)
        # Ray Data has no public way to end an execution from another thread.
        if executor := dataset._current_executor:
            threading.Thread(target=executor.shutdown, args=(True,), daemon=True).start()
        ray.kill(board)


def configure_ray_data() -> None:
    settings = ray.data.DataContext.get_current()
    settings.enable_progress_bars = settings.print_on_execution_start = False
    # One row to a block, so that each is handed on as soon as it exists.
    settings.target_max_block_size = settings.target_min_block_size = 1
    settings._max_num_blocks_in_streaming_gen_buffer = 64
    # Waiting for nodes, or for one long task, is no hang; the replicas watch their own engines.
    settings.execution_no_progress_timeout_s = -1
    settings.max_consecutive_actor_init_deaths = 5


def _build(setup: Setup, work: Work) -> Any:
    configure_ray_data()
    stored = bundle(work.tasks, len(work.tasks), setup.placement.replicas)
    step = _STORED_BUNDLES_PER_ITEM
    items = [_Item(stored[n : n + step]) for n in range(0, len(stored), step)]
    items += [_Item(group=group) for group in work.groups]
    rows = [{"item": msgspec.json.encode(item).decode()} for item in items]
    pool = ray.data.ActorPoolStrategy(
        size=setup.placement.replicas,
        max_tasks_in_flight_per_actor=_CALLS_PER_REPLICA,
        max_concurrent_calls_per_actor=_CALLS_PER_REPLICA,
        enable_true_multi_threading=True,
    )
    return (
        ray.data.from_items(rows, override_num_blocks=len(rows))
        .map_batches(prepare, fn_args=(setup,), batch_size=1, num_cpus=0.5)
        .map_batches(
            Replica,
            fn_constructor_args=(setup,),
            batch_size=1,
            compute=pool,
            runtime_env={"env_vars": _REPLICA_ENVIRONMENT},
            **cluster.reservation(setup.placement),
        )
    )


def prepare(batch: dict[str, Any], setup: Setup) -> Iterator[dict[str, list[str]]]:
    """The first stage. A stored task passes straight through."""
    setup.context.enter()
    gc.set_threshold(50_000)  # a window is many objects and no cycles
    item = msgspec.json.decode(str(batch["item"][0]), type=_Item)
    yield from map(_row, item.bundles)
    if item.group is None:
        return
    # Ray Data pauses a generator whose rows are not wanted yet. The next window must not wait
    # for that, or the engines would wait for it.
    bundles: queue.SimpleQueue[list[TaskRef] | None] = queue.SimpleQueue()
    threading.Thread(target=_store_windows, args=(setup, item.group, bundles), daemon=True).start()
    while tasks := bundles.get():
        yield _row(tasks)


def _store_windows(
    setup: Setup, group: OpenGroup, bundles: "queue.SimpleQueue[list[TaskRef] | None]"
) -> None:
    job, replicas = setup.context.job, setup.placement.replicas
    try:
        for manifest in prepare_group(job, Output.open(job.output), setup.scope, group, replicas):
            backlog = ray.get(setup.board.prepared.remote(manifest))
            for tasks in bundle(manifest.tasks, backlog, replicas):
                bundles.put(tasks)
    except Exception as error:
        with suppress(ray.exceptions.RayError):  # the run is over already
            ray.get(setup.board.fail.remote(Failure.of(error)))
    finally:
        bundles.put(None)


def _row(tasks: list[TaskRef]) -> dict[str, list[str]]:
    return {"tasks": [msgspec.json.encode(tasks).decode()]}
