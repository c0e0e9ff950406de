"""What the summary names as a job's limit, when one part of the job is made slow."""

import asyncio
import threading
import time

import pytest

from batchgen.cli.text import summary_text
from batchgen.engines import Engine
from batchgen.prepare import readers
from batchgen.render import windows
from batchgen.results.summary import ReplicaStatus
from batchgen.run.bottleneck import Bottlenecks
from batchgen.state.output import Output
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, prompts
from tests.support.server import answer

pytestmark = pytest.mark.usefixtures("virtual_clock")


class SlowEngine(Engine):
    """Answers one request at a time."""

    waiting, turn = 0, None

    async def send(self, request):
        self.turn = self.turn or asyncio.Lock()
        self.waiting += 1
        async with self.turn:
            self.waiting -= 1
            await asyncio.sleep(0.01)
        return answer(request.body)

    def queued(self):
        return self.waiting


class SlowHost(Engine):
    """Each request holds up the replica's loop, and none waits in the engine."""

    async def send(self, request):
        time.sleep(0.01)
        return answer(request.body)

    def queued(self):
        return 0

    def capacity(self):
        return 2


def test_a_slow_engine(tmp_path):
    summary = submit(make_job(tmp_path, prompts(200)), SlowEngine)
    assert summary.bottleneck.cause == "engine"
    shown = summary_text(summary)
    assert "the engine, " in shown and "engine.replicas" in shown


def test_a_slow_host(tmp_path):
    limit = submit(make_job(tmp_path, prompts(200)), SlowHost).bottleneck
    assert (limit.cause, "engine.replicas_per_gpu" in limit.advice) == ("host_cpu", True)


def test_slow_reading(tmp_path, monkeypatch):
    def slowly(*arguments):
        for number, window in enumerate(windows.read_windows(*arguments)):
            time.sleep(2.5 * (number == 1))
            yield window

    monkeypatch.setattr(readers, "read_windows", slowly)
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 20)
    limit = submit(make_job(tmp_path, prompts(30)), Echo).bottleneck
    assert (limit.cause, "input.path" in limit.advice) == ("reading", True)


def test_slow_storage(tmp_path, monkeypatch):
    job = make_job(tmp_path, prompts(200))
    output = Output.open(job.output)
    read, one_at_a_time = output.storage.read, threading.Lock()

    def slowly(url, *span):
        with one_at_a_time:  # or reading ahead would hide it
            time.sleep(0.2 * url.startswith(output.tasks))
        return read(url, *span)

    monkeypatch.setattr(output.storage, "read", slowly)
    limit = submit(job, Echo, output).bottleneck
    assert (limit.cause, "output.path" in limit.advice) == ("storage", True)


def test_a_running_job_is_judged_by_its_last_minutes_and_a_short_one_not_at_all(tmp_path):
    found = Bottlenecks(make_job(tmp_path))
    found.add([ReplicaStatus("a", limited_s={"engine": 0.5})], 0.5, "reading")
    assert found.whole() is None
    found.add([ReplicaStatus("a", limited_s={"engine": 900})], 900, "reading")
    found.add([ReplicaStatus("a", limited_s={"engine": 900, "storage": 300})], 300, "reading")
    assert (found.recent().cause, found.whole().cause) == ("storage", "engine")
    assert found.whole().share == pytest.approx(0.75)
