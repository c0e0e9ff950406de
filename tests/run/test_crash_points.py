"""Resumes from each prefix of a run's writes, which is all that a kill can leave behind."""

import asyncio
import contextlib
import io
import json
import threading

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgen.engines import Engine
from batchgen.errors import BatchgenError
from batchgen.order import exchanges, ordering, segments
from batchgen.prepare import snapshots
from batchgen.render import windows
from batchgen.replica import publisher
from batchgen.state import lease
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.preparation import Preparation
from tests.support.faults import Faulty, Memory, Recording
from tests.support.in_process import retry, submit
from tests.support.jobs import make_job, prompts, write_jsonl
from tests.support.server import answer, prompt_of

FIRST, EARLIER = prompts(7, "m"), prompts(3, "a")


class Cutting(Engine):
    """Cuts every third answer, unless it is given more tokens."""

    async def send(self, request):
        cut = prompt_of(request.body)[-1] in "036" and "max_tokens" not in request.body
        return answer(request.body, finish_reason="length" if cut else "stop")


class SlowCutting(Cutting):
    """Takes long enough for each answer to reach the journal before its part is written."""

    async def send(self, request):
        await asyncio.sleep(0.003)
        return await super().send(request)


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 5)
    monkeypatch.setattr(ordering, "MIN_TASK_REQUESTS", 3)
    monkeypatch.setattr(publisher, "JOURNAL_INTERVAL_S", 0.001)
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    monkeypatch.setattr(segments, "BLOCK_RECORDS", 2)


@pytest.fixture(params=["window", "job"])
def order(request):
    return request.param


def new_job(folder, order):
    return make_job(folder, FIRST, engine={"max_concurrency": 1}, optimize={"order": order})


def visible(store):
    """Opens every part, and checks that no record is there twice or beside another's answer."""
    parts = [data for url, (data, _) in list(store.objects.items()) if "/results/" in url]
    rows = [row for data in parts for row in pq.ParquetFile(io.BytesIO(data)).read().to_pylist()]
    assert len({row["id"] for row in rows}) == len(rows)
    assert all(row["text"] == f"re: {json.loads(row['input'])['prompt']}" for row in rows)
    return {row["id"]: row for row in rows}


def run(job, storage, command="submit", engine=Cutting):
    output = Output(job.output.path, storage)
    if command == "retry":
        return retry(job, engine, output, truncated=True, params={"max_tokens": 9})
    return submit(job, engine, output, sync_input=command == "sync")


def crashes(job, start, command):
    """Returns a copy of `start` as it was after each write of one run."""
    store = Recording(start.objects)
    run(job, store, command, SlowCutting)
    assert len(store.states) > 10
    return [Memory(objects) for objects in store.states]


def assert_finishes(job, store, records, command="submit"):
    before = visible(store)
    if f"{job.output.path}/_SUCCESS" in store.objects:
        assert len(before) >= len(FIRST)
    summary = run(job, store, command)
    after = visible(store)
    assert sorted(after) == sorted(record["id"] for record in records)
    assert (summary.state, summary.records.ok) == ("succeeded", len(records))
    assert not any("/journal/" in url for url in store.objects)
    assert summary.ordering.mode == job.optimize.order
    for id_, row in before.items():
        if id_ in after and row["finish_reason"] != "length":
            assert after[id_] == row
    return after


def test_a_first_run(tmp_path, order):
    job = new_job(tmp_path, order)
    stores = crashes(job, Memory(), "submit")
    assert any("/journal/" in url for store in stores for url in store.objects)
    for store in stores:
        assert_finishes(job, store, FIRST)


def test_a_split_file_that_takes_two_exchanges(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "GROUP_BYTES", 80)
    monkeypatch.setattr(exchanges, "MAX_SEGMENTS", 2)
    job = new_job(tmp_path, "job")
    for store in crashes(job, Memory(), "submit"):
        kept = {url: stored for url, stored in store.objects.items() if is_manifest(url)}
        rows = assert_finishes(job, store, FIRST)
        assert [rows[record["id"]]["row"] for record in FIRST] == list(range(len(FIRST)))
        assert kept.items() <= store.objects.items()
        assert not any("/segments/" in url for url in store.objects)
    assert all(any(mark in url for url in store.objects) for mark in ("-c-", "-m1-", "-m2-"))


def is_manifest(url):
    return "/windows/" in url or "/merges/" in url


def test_a_resume_with_a_new_file_that_sorts_first(tmp_path, order):
    job = new_job(tmp_path, order)
    half_done = next(store for store in crashes(job, Memory(), "submit") if visible(store))
    assert len(visible(half_done)) < len(FIRST)
    write_jsonl(tmp_path / "in" / "0.jsonl", EARLIER)
    for store in crashes(job, half_done, "submit"):
        assert_finishes(job, store, FIRST + EARLIER)


def test_a_retry(tmp_path, order):
    job, done = new_job(tmp_path, order), Memory()
    run(job, done)
    for store in crashes(job, done, "retry"):
        rows = assert_finishes(job, store, FIRST, "retry")
        assert {id_ for id_, row in rows.items() if row["round"] == 1} == {"m0", "m3", "m6"}
        assert {row["finish_reason"] for row in rows.values()} == {"stop"}


def test_a_sync(tmp_path, order):
    job, done = new_job(tmp_path, order), Memory()
    write_jsonl(tmp_path / "in" / "0.jsonl", prompts(2, "old"))
    run(job, done)
    write_jsonl(tmp_path / "in" / "0.jsonl", EARLIER)
    for store in crashes(job, done, "sync"):
        assert_finishes(job, store, FIRST + EARLIER, "sync")


def test_a_sync_that_is_killed_pays_for_no_kept_answer_again(tmp_path, order):
    job, done = new_job(tmp_path, order), Memory()
    run(job, done)
    before = visible(done)
    write_jsonl(tmp_path / "in" / "a.jsonl", records := EARLIER + FIRST[1:])
    for store in crashes(job, done, "sync"):
        visible(store)
        assert run(job, store, "sync").records.ok == len(records)
        after = visible(store)
        assert [after[one["id"]]["row"] for one in records] == list(range(len(records)))
        for id_ in (one["id"] for one in FIRST[1:]):
            assert after[id_]["finished_at"] == before[id_]["finished_at"]


def test_merges_that_are_known_before_their_exchange_are_not_waited_for(tmp_path):
    job, store = new_job(tmp_path, "job"), Memory()
    run(job, store)
    ledger = Ledger(Output(job.output.path, store))
    late = Preparation(ledger.snapshots, exchanges=[])
    for windows_of_item in ledger.preparation.manifests.values():
        for manifest in windows_of_item.values():
            late.add_manifest(manifest)
    late.add_exchange(ledger.preparation.exchanges[1])
    assert late.is_done


mishaps = st.tuples(
    st.sampled_from(["submit", "submit", "retry", "grow"]),
    st.sampled_from(["before", "after", "frozen", "frozen"]),
    st.integers(0, 80),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(mishaps, min_size=1, max_size=5), st.integers(0, 99))
def test_crashes_zombies_and_lost_replies_together(tmp_path_factory, order, steps, seed):
    folder = tmp_path_factory.mktemp("job")
    job, store, records = new_job(folder, order), Memory(), list(FIRST)
    thaw, threads, published = threading.Event(), [], {}

    def attempt(storage, command):
        with contextlib.suppress(BatchgenError):
            run(job, storage, command, SlowCutting)

    for number, (command, fault, at) in enumerate(steps):
        if command == "grow":
            write_jsonl(folder / "in" / f"{9 - number}.jsonl", added := prompts(3, f"g{number}-"))
            records += added
        faulty = Faulty(store, at, fault == "after", thaw if fault == "frozen" else None, 0.2, seed)
        threads.append(
            thread := threading.Thread(target=attempt, args=(faulty, command), daemon=True)
        )
        thread.start()
        while thread.is_alive() and not (fault == "frozen" and faulty.struck.is_set()):
            thread.join(0.005)
        published = visible(store) | published
    thaw.set()  # the zombies race the last run
    attempt(store, "submit")
    for thread in threads:
        thread.join()
    final = assert_finishes(job, store, records)
    for id_, row in published.items():
        assert final[id_] == row or (row["finish_reason"] == "length" and final[id_]["round"] > 0)
