"""A replica whose storage is slow, or stops answering."""

import asyncio
import threading
import time

import pytest

from batchgen.cli.text import progress_line
from batchgen.order import ordering
from batchgen.replica import publisher, read_ahead
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, submit
from tests.support.jobs import assert_each_once, make_job, prompts, wait_for

pytestmark = pytest.mark.usefixtures("virtual_clock")

TASK = 40


class Store:
    """Lets a test hold up every operation on the paths that it names."""

    def __init__(self, job):
        self.held, self.is_back, self.task_reads = (), threading.Event(), []
        self.output = Output(job.output.path, self)

    def __getattr__(self, name):
        def operate(url, *arguments):
            if any(folder in url for folder in self.held):
                self.is_back.wait()
            if name == "read" and "/tasks/" in url:
                self.task_reads.append(url)
            return getattr(Disk(), name)(url, *arguments)

        return operate


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(ordering, "task_size", lambda *_: TASK)


def run_with_trouble(job, store, on_send, trouble):
    """Runs `trouble` beside the job. Returns the lines of progress, and what `trouble` returned."""
    lines, found = [], []

    class Watched(Echo):
        async def send(self, request):
            await on_send()
            return await super().send(request)

    def beside():
        try:
            found.append(trouble(lines))
        finally:
            store.is_back.set()

    threading.Thread(target=beside, daemon=True).start()
    submit(job, Watched, store.output, lambda summary: lines.append(progress_line(summary)))
    return found[0]


def settled(counter, least):
    """Returns its length once it has passed `least` and stopped growing."""
    wait_for(lambda: len(counter) >= least, 30)
    count = 0
    while count < len(counter):
        count = len(counter)
        time.sleep(1)
    return count


def test_it_works_on_through_an_outage_and_says_so(tmp_path):
    job = make_job(tmp_path, prompts(1000), engine={"max_concurrency": 4})
    store, sent = Store(job), []

    async def on_send():
        sent.append(None)
        # The engine waits at 600, until the rest has been read ahead and the outage begins.
        while len(sent) >= 600 and not store.held:
            if len(store.task_reads) == len(Disk().files(store.output.tasks)):
                store.held = ("/",)
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.002)

    def outage(lines):
        wait_for(lambda: len(sent) > 1000, 30)
        return wait_for(lambda: [line for line in lines if "storage is not answering" in line], 30)

    assert run_with_trouble(job, store, on_send, outage)
    assert_each_once(job, prompts(1000))


def test_answers_wait_for_storage_only_within_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_BYTES", 2_000_000)
    records = [record | {"prompt": record["prompt"] + "x" * 5000} for record in prompts(600)]
    job = make_job(tmp_path, records, engine={"max_concurrency": 4})
    store, sent = Store(job), []

    async def on_send():
        sent.append(None)
        store.held = ("/results/", "/journal/") if len(sent) > 1 else ()

    store.stat, store.files = Disk().stat, Disk().files  # only writes hang
    # A record is held four times: in its input, its request, its text and its response.
    assert 100 <= run_with_trouble(job, store, on_send, lambda _: settled(sent, 100)) <= 161
    assert_each_once(job, records)


@pytest.mark.parametrize(("max_bytes", "ahead"), [(1, 1), (2_200_000, 5)])
def test_it_reads_ahead_only_within_a_bound(tmp_path, monkeypatch, max_bytes, ahead):
    monkeypatch.setattr(read_ahead, "MAX_BYTES", max_bytes)
    records = [record | {"prompt": record["prompt"] + "x" * 5000} for record in prompts(400)]
    job = make_job(tmp_path, records, engine={"max_concurrency": 1})
    store = Store(job)

    async def on_send():
        while not store.is_back.is_set():
            await asyncio.sleep(0.25)

    read = run_with_trouble(job, store, on_send, lambda _: settled(store.task_reads, 2))
    assert read == 1 + ahead  # a task takes a little over 400 KB
    assert len(store.task_reads) == len(set(store.task_reads))
