"""What the summary names as a job's bottleneck, when one part of the job is made slow."""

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
    assert "  bottleneck  the engine, " in shown and "engine.replicas" in shown


def test_a_slow_host(tmp_path):
    bottleneck = submit(make_job(tmp_path, prompts(200)), SlowHost).bottleneck
    assert (bottleneck.cause, "engine.replicas" in bottleneck.advice) == ("host_cpu", True)


@pytest.mark.parametrize(
    ("cause", "gpus", "says"),
    [
        ("engine", 1, "Add GPUs (engine.replicas)."),
        ("engine", 0, "The model runs on a CPU."),
        ("host_cpu", 1, "Raise engine.replicas_per_gpu,"),
        ("host_cpu", 0, "Raise engine.replicas,"),
    ],
)
def test_the_advice_fits_the_hardware(tmp_path, cause, gpus, says):
    bottlenecks = Bottlenecks(make_job(tmp_path))
    bottlenecks.add([ReplicaStatus("a", gpus=gpus, limited_s={cause: 5})], 5, "reading")
    assert bottlenecks.whole().advice.startswith(says)


def test_slow_reading(tmp_path, monkeypatch):
    def slowly(*arguments):
        for number, window in enumerate(windows.read_windows(*arguments)):
            time.sleep(2.5 * (number == 1))
            yield window

    monkeypatch.setattr(readers, "read_windows", slowly)
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 20)
    bottleneck = submit(make_job(tmp_path, prompts(30)), Echo).bottleneck
    assert (bottleneck.cause, "input.path" in bottleneck.advice) == ("reading", True)


def test_slow_storage(tmp_path, monkeypatch):
    job = make_job(tmp_path, prompts(200))
    output = Output.open(job.output)
    read, one_at_a_time = output.storage.read, threading.Lock()

    def slowly(url, *span):
        with one_at_a_time:  # or reading ahead would hide it
            time.sleep(0.2 * url.startswith(output.tasks))
        return read(url, *span)

    monkeypatch.setattr(output.storage, "read", slowly)
    bottleneck = submit(job, Echo, output).bottleneck
    assert (bottleneck.cause, "output.path" in bottleneck.advice) == ("storage", True)


def test_a_running_job_is_judged_by_its_last_minutes_and_a_short_one_not_at_all(tmp_path):
    found = Bottlenecks(make_job(tmp_path))
    found.add([ReplicaStatus("a", limited_s={"engine": 0.5})], 0.5, "reading")
    assert found.whole() is None
    found.add([ReplicaStatus("a", limited_s={"engine": 900})], 900, "reading")
    found.add([ReplicaStatus("a", limited_s={"engine": 900, "storage": 300})], 300, "reading")
    assert (found.recent().cause, found.whole().cause) == ("storage", "engine")
    assert found.whole().share == pytest.approx(0.75)
