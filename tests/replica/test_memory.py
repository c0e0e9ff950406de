"""What a replica and the driver hold must not follow the size of the job."""

import asyncio
import gc
import tracemalloc

import pyarrow as pa

from batchgen.records import Request, Result
from batchgen.replica import publisher
from batchgen.state import tables
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.support.in_process import Echo, row_of, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of


def held_bytes():
    return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()


def test_a_published_task_is_freed_without_a_garbage_collection(tmp_path):
    submit(make_job(tmp_path, prompts(1), output="loads-what-every-job-needs"))
    records = [record | {"prompt": record["prompt"] + "x" * 20_000} for record in prompts(400)]
    job = make_job(tmp_path, records)
    gc.disable()
    tracemalloc.start()
    try:
        before = held_bytes()
        submit(job)
        held = held_bytes() - before
    finally:
        tracemalloc.stop()
        gc.enable()
    assert len(list((tmp_path / "out" / "results").iterdir())) > 10
    assert held < 400 * 20_000  # with its answer, a record takes four times its prompt


def test_an_embedding_is_held_as_packed_numbers():
    reply = {"data": [{"embedding": [n + 0.5 for n in range(1024)]}]}
    result = row_of(Request("embedding", {"model": "m"}), reply)
    assert list(result.embedding) == reply["data"][0]["embedding"]
    assert memoryview(result.embedding).nbytes == 4 * 1024


def test_packed_embeddings_reach_their_rows(tmp_path):
    job = make_job(
        tmp_path, [{"input": "abc"}, {"input": "abc"}, {}], request={"task": "embedding"}
    )
    submit(job)
    assert [row["embedding"] for row in rows_of(job)] == [[3, 0.5], [3, 0.5], None]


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


def test_a_replica_starts_tasks_only_within_a_bound(tmp_path, monkeypatch, virtual_clock):
    monkeypatch.setattr(publisher, "MAX_RUNNING_BYTES", 500_000)
    records = [record | {"prompt": record["prompt"] + "x" * 5000} for record in prompts(400)]
    in_flight, most = set(), 0

    class Slow(Echo):
        async def send(self, request):
            nonlocal most
            in_flight.add(id(request))
            most = max(most, len(in_flight))
            await asyncio.sleep(0.1)
            in_flight.remove(id(request))
            return await super().send(request)

    submit(job := make_job(tmp_path, records, engine={"max_concurrency": 1000}), Slow)
    assert_each_once(job, records)
    assert 50 <= most <= 100  # a record takes 10 KB, and the last task may pass the bound


def test_a_journalled_embedding_comes_back_packed():
    stored = tables.results_table([Result("ok", 0, embedding=[0.5] * 64), Result("ok", 0)])
    vector, none = (result.embedding for result in tables.results_of(stored))
    assert (memoryview(vector).nbytes, list(vector), none) == (256, [0.5] * 64, None)
