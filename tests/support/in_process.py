"""The real driver, scheduler, readers and replicas, on one event loop in place of Ray."""

import asyncio
import itertools
import threading
from contextlib import contextmanager

from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.errors import Failure
from batchgen.prepare.steps import run_step
from batchgen.replica.replica import Replica
from batchgen.results.summary import ReplicaStatus
from batchgen.run.run import RunOptions, run_job
from batchgen.run.runner import Readiness
from batchgen.scheduler.scheduler import Scheduler
from batchgen.state.documents import Selection
from batchgen.state.output import Output
from tests.support.server import answer


class Echo(Engine):
    async def send(self, request):
        return answer(request.body)


class LocalPool:
    """Does what Ray does for a run: it starts the readers and replicas, and restarts a replica."""

    def __init__(self, output, engine=build_engine):
        self.output, self.engine = output, engine
        self._names = itertools.count()

    def check(self, job, files, model_revision):
        return Readiness()

    @contextmanager
    def start(self, work):
        self._work, self._loop, self._running = work, asyncio.new_event_loop(), []
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self._call(self._start())
        try:
            yield self
        finally:
            self._call(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    def start_replicas(self):
        self._call(self._start_replicas())

    def prepare(self, steps):
        self._call(self._prepare(steps))

    def close_input(self):
        self._call(self._scheduler.close_input())

    def updates(self):
        return (self._call(self._scheduler.next_update()) for _ in itertools.count())

    def stop(self):
        return self._call(self._scheduler.stop(2))

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        work, replicas = self._work, self._work.job.engine.replicas
        self._size, stall_s = replicas.max if replicas else 1, work.job.retry.stall_timeout_s
        self._scheduler = Scheduler(
            work.tasks,
            work.expects_tasks,
            self._size,
            stall_s,
            self._restart,
            spent=work.spent,
            rules=work.start_rules(),
        )

    async def _start_replicas(self):
        self._slots = {slot: self._start_replica(slot) for slot in map(str, range(self._size))}

    async def _prepare(self, steps):
        self._running.append(asyncio.create_task(self._read(steps)))

    def _start_replica(self, slot):
        work, identity = self._work, ReplicaStatus(f"replica-{next(self._names)}")
        replica = Replica(
            work.job,
            self.output,
            work.scope,
            self._scheduler,
            lambda: self.engine(EngineConfig(work.job)),
            identity,
        )
        self._running.append(asyncio.create_task(replica.run(slot, slot, work.lease)))
        return self._running[-1]

    def _restart(self, slot):
        self._slots[slot].cancel()
        self._slots[slot] = self._start_replica(slot)

    async def _read(self, steps):
        work = self._work
        try:
            for step in steps:
                manifests = run_step(work.job, self.output, work.scope, step)
                while manifest := await asyncio.to_thread(next, manifests, None):
                    if not await self._scheduler.add_manifest(manifest):
                        return
        except Exception as error:
            await self._scheduler.fail(Failure.of(error))

    async def _stop(self):
        if self._running:
            await asyncio.wait(self._running)
        await self._loop.shutdown_default_executor()


def submit(job, engine=Echo, output=None, show=lambda summary: None, **options):
    """`engine` is called with an EngineConfig; pass None for the job's own."""
    output = output or Output.open(job.output)
    pool = LocalPool(output, engine or build_engine)
    return run_job(job, RunOptions(**options), output, pool, show)


def retry(job, engine=Echo, output=None, **selection):
    return submit(job, engine, output, add_input=False, retry=Selection(**selection))
