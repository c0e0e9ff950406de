"""The actor in the engine pool: a Worker on its own event loop, behind Ray Data's calls."""

import asyncio
import gc
import os
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import ray

from batchgen.engines.processes import guard_group
from batchgen.errors import Failure, StorageError
from batchgen.pipeline.context import Context
from batchgen.pipeline.metrics import Metrics
from batchgen.pipeline.placement import Placement
from batchgen.pipeline.spanning import engine_for
from batchgen.replica.replica import Assignment, Worker
from batchgen.results.summary import ReplicaStatus
from batchgen.run.heartbeat import superseded
from batchgen.state import lease
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo

_REPORT_INTERVAL_S = 0.5
_LEASE_INTERVAL_S = 3.0
_POLL_S = 1.0


@dataclass(frozen=True)
class Setup:
    """What both stages are given."""

    context: Context
    board: Any
    scope: Scope
    lease: int
    model_revision: str | None
    placement: Placement


class Replica:
    """Ray Data keeps an actor only while it has a call, so the newest call waits for everything.

    Every other call returns as soon as its tasks have been taken. A slow answer therefore holds
    up one part, and never the tasks behind it.
    """

    def __init__(self, setup: Setup) -> None:
        setup.context.enter()
        self._setup, self._board = setup, setup.board
        self._output = Output.open(setup.context.job.output)
        runtime = ray.get_runtime_context()
        self._actor, self._actor_id = runtime.current_actor, runtime.get_actor_id()
        self._identity = ReplicaStatus(
            uuid.uuid4().hex[:8],
            ray.util.get_node_ip_address(),
            os.getpid(),
            setup.placement.gpus,
            [str(gpu) for gpu in ray.get_gpu_ids()],
        )
        if os.getpgrp() == os.getpid():  # as Ray starts its workers
            guard_group(os.getpid())
        # Nearly all that a replica allocates is freed by counting; frequent sweeps only cost time.
        gc.set_threshold(50_000)
        self._calls = 0
        self._newest: asyncio.Future[None] | None = None
        self._has_call = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        # This does not wait for the model: once it has handed out its last task, Ray Data drops
        # actors that are still starting, however much work is left on the board.
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        tasks = msgspec.json.decode(str(batch["tasks"][0]), type=list[TaskRef])
        asyncio.run_coroutine_threadsafe(self._carry(tasks), self._loop).result()
        return batch

    async def take(self) -> Assignment:
        while True:
            await self._has_call.wait()
            given: Assignment | None = await self._board.take.remote(self._identity.id, _POLL_S)
            if given:
                return given

    async def done(self, task: TaskRef, part: PartInfo) -> None:
        await self._board.done.remote(task.name, part, self._worker.status(self._identity)[0])

    async def _start(self) -> None:
        setup = self._setup
        self._worker = Worker(
            setup.context.job,
            self._output,
            setup.scope,
            self,
            lambda: engine_for(setup.context, setup.model_revision, setup.placement),
            setup.placement.replicas,
        )
        await self._board.join.remote(self._actor_id, self._identity)
        self._life = asyncio.create_task(self._live())
        self._loading = asyncio.create_task(self._announce_load())

    async def _announce_load(self) -> None:
        await self._worker.supervisor.loaded.wait()
        await self._board.loaded.remote(self._actor_id)

    async def _carry(self, tasks: list[TaskRef]) -> None:
        if self._newest and not self._newest.done():
            self._newest.set_result(None)
        self._newest = replaced = self._loop.create_future()
        self._calls += 1
        self._has_call.set()
        await self._board.offer.remote(tasks)
        while not replaced.done():
            idle = asyncio.ensure_future(self._board.until_idle.remote(self._identity.id, _POLL_S))
            await asyncio.wait([idle, replaced], return_when=asyncio.FIRST_COMPLETED)
            if idle.done() and idle.result():
                break
        self._calls -= 1
        if not self._calls:
            self._has_call.clear()

    async def _live(self) -> None:
        """Ends with the run: on the driver's word, a newer lease, or a failure."""
        working = asyncio.create_task(self._worker.run())
        stopping = asyncio.ensure_future(self._board.until_stopping.remote())
        displaced = asyncio.create_task(self._until_displaced())
        reporting = asyncio.create_task(self._report())
        await asyncio.wait([working, stopping, displaced], return_when=asyncio.FIRST_COMPLETED)
        error = working.exception() if working.done() else None
        working.cancel()
        if error or displaced.done():
            self._board.fail.remote(Failure.of(error or superseded(self._output)))
        with suppress(StorageError):
            await self._worker.save()
        self._board.saved.remote(self._identity.id)
        # The driver ends this actor. Should it be frozen or gone, the GPUs are freed all the same.
        await asyncio.wait([working])
        await displaced
        reporting.cancel()
        ray.kill(self._actor, no_restart=True)

    async def _report(self) -> None:
        metrics = Metrics(self._setup.context.job.name)
        while True:
            status, unpublished = self._worker.status(self._identity)
            metrics.update(status)
            await self._board.report.remote(status, unpublished)
            await asyncio.sleep(_REPORT_INTERVAL_S)

    async def _until_displaced(self) -> None:
        while True:
            with suppress(StorageError):  # the journal meets the same trouble, and reports it
                standing = await asyncio.to_thread(lease.standing, self._output, self._setup.lease)
                if standing is lease.Standing.SUPERSEDED:
                    return
            await asyncio.sleep(_LEASE_INTERVAL_S)
