"""Runs any job on the product's in-process pool, with an engine and a store of the test's own."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from click.testing import CliRunner

from batchgen.cli import running
from batchgen.cli.main import main
from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.launch.execute import execute
from batchgen.launch.session import Session
from batchgen.pool.in_process import InProcessPipeline, InProcessPool
from batchgen.replica.answers import read_answer
from batchgen.run.run import RunOptions, run_job
from batchgen.state.documents import Selection
from batchgen.state.output import Output
from tests.support.server import answer


class Echo(Engine):
    async def send(self, request):
        return answer(request.body)


class SharedPool(InProcessPool):
    """Has as many replicas as the job asks for."""

    def __init__(self, job, engine, is_kept=True):
        size = job.engine.replicas.max if job.engine.replicas else 1
        super().__init__(EngineConfig(job), engine, size, is_kept=is_kept)

    def kill_replica(self, slot="0"):
        """Starts another in its place, as Ray does. Call it from an engine."""
        self._restart(slot)


class LocalPool:
    """Runs a job's readers, and its tasks on a `shared` pool or on one of its own."""

    def __init__(self, output, engine=build_engine, shared=None):
        self.output, self.engine, self._shared = output, engine, shared

    def check(self, job, *arguments):
        return LocalSession(self.engine).check(job, *arguments)

    @contextmanager
    def start(self, work):
        with ExitStack() as stack:
            pool = self._shared or stack.enter_context(SharedPool(work.job, self.engine, False))
            yield stack.enter_context(InProcessPipeline(pool, work, self.output))


def submit(job, engine=Echo, output=None, show=lambda summary: None, pool=None, **options):
    """`engine` is called with an EngineConfig; pass None for the job's own."""
    output = output or Output.open(job.output)
    runner = LocalPool(output, engine or build_engine, pool)
    return run_job(job, RunOptions(**options), output, runner, show)


def retry(job, engine=Echo, output=None, **selection):
    return submit(job, engine, output, add_input=False, retry=Selection(**selection))


def row_of(request, response):
    return read_answer(request, response, 1, False)


class LocalSession(Session):
    """The product's session, which here runs every job in this process."""

    def __init__(self, engine=build_engine, command="submit"):
        super().__init__(None, command)
        self.engine = engine

    def connect(self):
        raise AssertionError("This command needs Ray.")

    def check(self, job, *arguments):
        """Where a test's engine stands in for vLLM, there is no model or GPU to check."""
        if job.engine.type == "vllm":
            stand_in = job.engine.model_copy(update={"type": f"{__name__}:Echo"})
            job = job.model_copy(update={"engine": stand_in})
        return super().check(job, *arguments)

    def start(self, work):
        return LocalPool(Output.open(work.job.output), self.engine).start(work)

    def _can_run_in_process(self, job):
        return True


def typed(*words, engine=build_engine, code=0):
    """Runs a command line in this process, and returns what it printed."""

    def run(command, show):
        with LocalSession(engine, command.name) as session:
            outcome = execute(command, session, lambda summary: None, None)
        show(outcome, sys.stdout, sys.stderr)
        sys.exit(outcome.exit_code)

    with mock.patch.object(running, "_run", run):
        done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output
