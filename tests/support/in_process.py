"""The real driver, planner and worker, with a thread in place of Ray."""

import asyncio
import threading
from contextlib import contextmanager

from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.errors import Failure
from batchgen.prepare.tasks import prepare_group
from batchgen.replica.replica import Assignment, Worker
from batchgen.results.summary import ReplicaStatus
from batchgen.run.run import RunOptions, run_job
from batchgen.run.runner import Readiness, StatusUpdate
from batchgen.state.documents import Selection
from batchgen.state.output import Output
from tests.support.server import answer


class Echo(Engine):
    async def send(self, request):
        return answer(request.body)


class ThreadRunner:
    def __init__(self, output, engine=build_engine):
        self.output, self.engine = output, engine

    def check(self, job, files, model_revision):
        return Readiness()

    @contextmanager
    def start(self, work):
        self._news, self._lock, self._changed = StatusUpdate(), threading.Lock(), threading.Event()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._queue = asyncio.Queue()
        config = EngineConfig(work.job)
        self._worker = Worker(work.job, self.output, work.scope, self, lambda: self.engine(config))
        thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        thread.start()
        try:
            yield self._follow()
        finally:
            self._loop.call_soon_threadsafe(self._stop.set)
            thread.join()
            self._loop.close()

    async def take(self):
        return Assignment(await self._queue.get())

    async def done(self, task, part):
        with self._lock:
            self._news.parts[task.name] = part
            self._news.replicas = self._replicas()
        self._changed.set()

    def _replicas(self):
        return [self._worker.status(ReplicaStatus("only"))[0]]

    async def _report(self):
        while True:
            await asyncio.sleep(0.25)
            with self._lock:
                self._news.replicas = self._replicas()

    def _follow(self):
        while True:
            self._changed.wait(0.05)
            self._changed.clear()
            with self._lock:
                news, self._news = self._news, StatusUpdate()
            yield news

    def _run(self, work):
        self._loop.run_until_complete(self._main(work))
        self._loop.run_until_complete(self._loop.shutdown_default_executor())

    async def _main(self, work):
        stages = [self._reporting(self._worker.run()), self._reporting(self._prepare(work))]
        tasks = [asyncio.create_task(stage) for stage in (*stages, self._report())]
        await self._stop.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._reporting(self._worker.save())

    async def _reporting(self, stage):
        try:
            await stage
        except Exception as error:
            with self._lock:
                self._news.failure = self._news.failure or Failure.of(error)
            self._changed.set()

    async def _prepare(self, work):
        for task in work.tasks:
            self._queue.put_nowait(task)
        for group in work.groups:
            manifests = prepare_group(work.job, self.output, work.scope, group)
            while manifest := await asyncio.to_thread(next, manifests, None):
                with self._lock:
                    self._news.manifests.append(manifest)
                self._changed.set()
                for task in manifest.tasks:
                    self._queue.put_nowait(task)


def submit(job, engine=Echo, output=None, **options):
    """`engine` is called with an EngineConfig; pass None for the job's own."""
    output = output or Output.open(job.output)
    runner = ThreadRunner(output, engine or build_engine)
    return run_job(job, RunOptions(**options), output, runner, lambda summary: None)


def retry(job, engine=Echo, output=None, **selection):
    return submit(job, engine, output, add_input=False, retry=Selection(**selection))
