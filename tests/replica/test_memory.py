"""What a replica and the driver hold must not follow the size of the job."""

import gc
import threading
import time
import weakref

import pytest

from batchgen.pipeline.dispatch import bundle
from batchgen.prepare import ordering
from batchgen.records import Request
from batchgen.replica import replica as worker
from batchgen.replica.answers import read_answer
from batchgen.replica.tasks import OpenTask
from batchgen.state.documents import TaskRef
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, wait_for


def test_a_published_task_is_freed_without_a_garbage_collection(tmp_path, monkeypatch):
    published, publish = weakref.WeakSet(), OpenTask.publish
    monkeypatch.setattr(OpenTask, "publish", lambda task: published.add(task) or publish(task))
    gc.disable()
    try:
        submit(make_job(tmp_path, prompts(900)))
        assert len(list((tmp_path / "out" / "results").iterdir())) > 20
        assert len(published) < 5  # the worker's loops still name their latest
    finally:
        gc.enable()


@pytest.mark.parametrize(("task_size", "most_held"), [(100, 800), (300, 600)])
def test_slow_storage_leaves_no_more_in_memory_when_tasks_are_larger(
    tmp_path, monkeypatch, task_size, most_held
):
    monkeypatch.setattr(worker, "_MOST_RECORDS", 900)
    monkeypatch.setattr(ordering, "task_size", lambda records: task_size)
    sent, held, first = [], [], threading.Lock()

    class Counting(Echo):
        async def send(self, request):
            sent.append(request)
            return await super().send(request)

    class Stalling(Disk):
        def create(self, url, data):
            if "/results/" in url:
                with first:
                    if not held:
                        wait_for(lambda: len(sent) > most_held, 20)
                        time.sleep(0.5)  # for the worker to take more, if it would
                        held.append(len(sent))
            return super().create(url, data)

    job = make_job(tmp_path, prompts(3000))
    submit(job, Counting, Output(job.output.path, Stalling()))
    assert held[0] - 1 == most_held  # less the warm-up
    assert_each_once(job, prompts(3000))


def test_an_embedding_is_held_as_packed_numbers():
    reply = {"data": [{"embedding": [n + 0.5 for n in range(1024)]}]}
    result = read_answer(Request("embedding", {"model": "m"}), reply, 1, False)
    assert list(result.embedding) == reply["data"][0]["embedding"]
    assert memoryview(result.embedding).nbytes == 4 * 1024


def test_packed_embeddings_reach_their_rows(tmp_path):
    job = make_job(
        tmp_path, [{"input": "abc"}, {"input": "abc"}, {}], request={"task": "embedding"}
    )
    submit(job)
    assert [row["embedding"] for row in rows_of(job)] == [[3, 0.5], [3, 0.5], None]


@pytest.mark.parametrize("count", [0, 1, 63, 64, 1000, 100_000])
@pytest.mark.parametrize("replicas", [1, 8])
def test_rows_are_few_and_yet_plenty_for_every_replica(count, replicas):
    tasks = [TaskRef(str(n), "x", 1) for n in range(count)]
    rows = bundle(tasks, count, replicas)
    assert [task for row in rows for task in row] == tasks
    assert min(count, 32 * replicas) <= len(rows) <= 64 * replicas


def test_a_second_ledger_shares_unchanged_parts_and_misses_no_loss(tmp_path):
    job = make_job(tmp_path, prompts(100))
    submit(job)
    output = Output.open(job.output)
    first = Ledger(output)
    kept, lost, *_ = sorted(first.parts)
    output.storage.delete(output.part_url(lost))
    second = Ledger(output, first.parts)
    assert second.parts[kept] is first.parts[kept]
    assert list(second.pending) == [lost]
