"""The real driver, dispatcher, readers and replicas, on one event loop in place of Ray."""

import asyncio
import itertools
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

from click.testing import CliRunner

from batchgen.cli import running
from batchgen.cli.main import main
from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.errors import Failure
from batchgen.launch.execute import execute
from batchgen.prepare.steps import run_step
from batchgen.replica.answers import read_answer
from batchgen.replica.replica import Replica, scheduler_of
from batchgen.requests.base import tokens_used
from batchgen.results.summary import ReplicaStatus
from batchgen.run.run import RunOptions, run_job
from batchgen.run.runner import Readiness
from batchgen.scheduler.dispatcher import Dispatcher, RunClosed
from batchgen.state.documents import Selection
from batchgen.state.output import Output
from tests.support.server import answer


class Echo(Engine):
    async def send(self, request):
        return answer(request.body)


class SharedPool:
    """Does what Ray does for a pool: it starts the replicas, and restarts one."""

    def __init__(self, job, engine, is_kept=True):
        self.size, self.is_kept = job.engine.replicas.max if job.engine.replicas else 1, is_kept
        self._build = lambda: engine(EngineConfig(job))
        self._loop, self._slots, self.running = asyncio.new_event_loop(), {}, []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self.dispatcher, self.names = Dispatcher(self._restart), map(str, itertools.count())

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.call(self._end())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def invite(self, run, visit):
        await self.dispatcher.invite(run, visit, self.is_kept)
        for slot in [] if self._slots else map(str, range(self.size)):
            self._start_replica(slot)

    def _start_replica(self, slot):
        replica = Replica(self.dispatcher, self._build, ReplicaStatus(slot))
        self._slots[slot] = asyncio.create_task(replica.run())
        self.running.append(self._slots[slot])

    def _restart(self, slot):
        self._slots[slot].cancel()
        self._start_replica(slot)

    async def _end(self):
        await self.dispatcher.end()
        if self.running:
            await asyncio.wait(self.running)
        await self._loop.shutdown_default_executor()


class LocalPool:
    """Runs a job's readers, and its tasks on a `shared` pool or on one of its own."""

    def __init__(self, output, engine=build_engine, shared=None):
        self.output, self.engine, self._shared = output, engine, shared

    def check(self, job, files, model_revision):
        return Readiness()

    @contextmanager
    def start(self, work):
        with ExitStack() as stack:
            pool = self._shared or stack.enter_context(SharedPool(work.job, self.engine, False))
            self._pool, self._work, self._run = pool, work, next(pool.names)
            self._scheduler = scheduler_of(pool.dispatcher, self._run)
            given = work.tasks, work.expects_tasks, pool.size, work.job.retry.stall_timeout_s
            rules = work.start_rules()
            pool.call(pool.dispatcher.open(self._run, *given, spent=work.spent, rules=rules))
            try:
                yield self
            finally:
                pool.call(pool.dispatcher.close(self._run))

    def start_replicas(self):
        work = self._work

        async def visit(replica, run):
            worker = replica.worker(work.job, self.output, work.scope, self._scheduler)
            await worker.run(replica.slot, replica.slot, work.lease)

        self._pool.call(self._pool.invite(self._run, visit))

    def prepare(self, steps):
        self._pool.call(self._prepare(steps))

    def close_input(self):
        self._pool.call(self._scheduler.close_input())

    def updates(self):
        return (self._pool.call(self._scheduler.next_update()) for _ in itertools.count())

    def stop(self):
        return self._pool.call(self._scheduler.stop(2))

    async def _prepare(self, steps):
        self._pool.running.append(asyncio.create_task(self._read(steps)))

    async def _read(self, steps):
        work, scheduler = self._work, self._scheduler
        with suppress(RunClosed):
            try:
                for step in steps:
                    manifests = run_step(work.job, self.output, work.scope, step)
                    while manifest := await asyncio.to_thread(next, manifests, None):
                        if not await scheduler.add_manifest(manifest, work.reads_only):
                            return
            except Exception as error:
                await scheduler.fail(Failure.of(error))


def submit(job, engine=Echo, output=None, show=lambda summary: None, pool=None, **options):
    """`engine` is called with an EngineConfig; pass None for the job's own."""
    output = output or Output.open(job.output)
    runner = LocalPool(output, engine or build_engine, pool)
    return run_job(job, RunOptions(**options), output, runner, show)


def retry(job, engine=Echo, output=None, **selection):
    return submit(job, engine, output, add_input=False, retry=Selection(**selection))


def row_of(request, response):
    return read_answer(request, response, tokens_used(response), 1, False)


class Session:
    """Stands where a command's Ray does. `engine` is as for `submit`."""

    is_private = True

    def __init__(self, engine=build_engine):
        self.engine = engine

    def begin_step(self, job, later):
        pass

    def context(self, job):
        raise AssertionError("This command needs Ray.")

    def check(self, job, files, revision):
        return Readiness()

    def start(self, work):
        return LocalPool(Output.open(work.job.output), self.engine).start(work)


def typed(*words, engine=build_engine, code=0):
    """Runs a command line in this process, and returns what it printed."""

    def run(command, show):
        outcome = execute(command, Session(engine), lambda summary: None, None)
        show(outcome, sys.stdout, sys.stderr)
        sys.exit(outcome.exit_code)

    with mock.patch.object(running, "_run", run):
        done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output
