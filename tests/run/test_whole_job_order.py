"""Jobs that are ordered as a whole, with windows of 200 records."""

import asyncio
import json
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgen.cli.text import progress_line, summary_text
from batchgen.errors import BatchgenError, UsageError
from batchgen.exports.writing import export
from batchgen.order import exchanges, merges, segments
from batchgen.prepare import readers, snapshots
from batchgen.render import windows
from batchgen.run import stages
from batchgen.spec.job import OutputSpec
from batchgen.state.output import Output
from tests.support.faults import Faulty
from tests.support.in_process import Echo, retry, submit
from tests.support.jobs import (
    ROOT,
    assert_each_once,
    finish,
    job_file,
    make_job,
    on_small_disk,
    prompts,
    rows_of,
    start_cli,
    wait_for,
)
from tests.support.questions import questions_by_file, save_files, text, times_computed
from tests.support.server import answer, prompt_of

JOB, GREEDY = {"order": "job"}, {"params": {"temperature": 0}}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 200)
    monkeypatch.setattr(segments, "BLOCK_RECORDS", 8)


def sent_by(job, **options):
    sent = []

    class Noting(Echo):
        async def send(self, request):
            sent.append(prompt_of(request.body))
            return await super().send(request)

    return submit(job, Noting, **options), [prompt for prompt in sent if prompt != "Hi"]


def exported_ids(job, folder):
    export(job.output, str(folder / "e.jsonl"))
    return [json.loads(line)["id"] for line in (folder / "e.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("most_segments", [256, 4])
def test_each_document_is_computed_once_with_nothing_set(tmp_path, monkeypatch, most_segments):
    monkeypatch.setattr(exchanges, "MAX_SEGMENTS", most_segments)
    records = save_files(tmp_path / "in", questions_by_file(300, 8, 2000))
    summary, sent = sent_by(job := make_job(tmp_path))
    assert times_computed(sent) < 1.1
    assert_each_once(job, records)
    assert exported_ids(job, tmp_path) == [record["id"] for record in records]
    assert (summary.ordering.mode, summary.ordering.is_estimate) == ("job", False)
    assert 0.8 < summary.ordering.saving < 7 / 8
    assert f"whole job, which leaves {summary.ordering.saving:.0%} less" in summary_text(summary)
    assert not list((tmp_path / "out/_state/segments").iterdir())


def test_windows_compute_each_document_again(tmp_path):
    save_files(tmp_path / "in", questions_by_file(300, 4))
    summary, sent = sent_by(make_job(tmp_path, optimize={"order": "window"}))
    assert times_computed(sent) > 3.9 and summary.ordering.mode == "window"


def test_identical_requests_that_are_far_apart_are_sent_once(tmp_path):
    twins = [record | {"id": f"twin {record['id']}"} for record in prompts(1000)]
    records = save_files(tmp_path / "in", [prompts(1000), twins])
    summary, sent = sent_by(job := make_job(tmp_path, request=GREEDY))
    assert len(sent) <= 1015  # each border between merges may part one pair
    assert summary.records.deduplicated == 2000 - len(sent)
    assert_each_once(job, records)


def test_a_prefix_that_most_records_share_is_spread_over_merges_and_replicas(tmp_path):
    records = [{"id": str(n), "prompt": f"{text(0, 900)} {n % 10 and 1}"} for n in range(1500)]
    answered = Counter()

    class Slow(Echo):
        async def send(self, request):
            answered[self] += 1
            await asyncio.sleep(0.01)
            return await super().send(request)

    engine = {"replicas": 3, "max_concurrency": 8}
    submit(job := make_job(tmp_path, records, optimize=JOB, engine=engine), Slow)
    assert_each_once(job, records)
    assert len(answered) == 3 and min(answered.values()) > 300
    merged = (json.loads(path.read_text()) for path in (tmp_path / "out/_state/merges").iterdir())
    assert max(sum(task["records"] for task in m["tasks"]) for m in merged) < 300


def test_adapters_stay_apart(tmp_path):
    records = [record | {"model": "ab"[n % 2]} for n, record in enumerate(prompts(1000))]
    models = []

    class Noting(Echo):
        async def send(self, request):
            models.append(request.body["model"])
            return await super().send(request)

    model = {"name": "m", "adapters": {"a": "x/a", "b": "x/b"}}
    submit(make_job(tmp_path, records, optimize=JOB, model=model), Noting)
    assert times_computed(models[1:]) <= 2


def test_a_resumed_job_does_not_order_again(tmp_path, monkeypatch):
    records = save_files(tmp_path / "in", questions_by_file(300, 4))
    job, made = make_job(tmp_path, optimize=JOB), []
    store, read = readers._store, merges._read
    monkeypatch.setattr(readers, "_store", lambda *a: made.append(None) or store(*a))
    monkeypatch.setattr(merges, "_read", lambda *a: made.append(None) or read(*a))
    kills = 0
    while not (tmp_path / "out/_SUCCESS").exists():
        output = Output.open(job.output)
        stored = len(output.storage.files(f"{output.url}/_state"))
        try:
            submit(job, output=Output(output.url, Faulty(output.storage, 60 + 2 * stored)))
        except BatchgenError:
            kills += 1
            for lease in output.storage.files(output.leases):  # as if its process were gone
                output.storage.delete(lease.url)
    assert_each_once(job, records)
    needed = len(output.storage.files(output.manifests) + output.storage.files(output.merges))
    assert kills > 2 and len(made) <= needed + kills


def test_new_files_a_sync_and_a_retry(tmp_path):
    first = questions_by_file(150, 3)
    save_files(tmp_path / "in", [first[0], [], first[1]])
    job = make_job(tmp_path, optimize=JOB)

    class Cutting(Echo):
        async def send(self, request):
            is_cut = prompt_of(request.body).startswith("7 ")
            return answer(request.body, finish_reason="length" if is_cut else "stop")

    submit(job, Cutting)
    (tmp_path / "in/001.jsonl").write_text("".join(json.dumps(r) + "\n" for r in first[2]))
    assert len(sent_by(job)[1]) == 150
    assert exported_ids(job, tmp_path) == [r["id"] for r in first[0] + first[2] + first[1]]
    save_files(tmp_path / "in", [prompts(5)])
    with pytest.raises(UsageError, match="--sync-input"):
        submit(job)
    assert len(sent_by(job, sync_input=True)[1]) == 5
    retry(job, truncated=True)
    assert_each_once(job, records := prompts(5) + first[2] + first[1])
    assert [row["id"] for row in rows_of(job) if row["round"]] == ["1-7"]
    assert exported_ids(job, tmp_path) == [record["id"] for record in records]


def test_a_job_with_no_results_is_replaced_by_its_correction(tmp_path):
    class Refusing(Echo):
        async def start(self):
            while len(list((tmp_path / "out/_state").glob("merges/*"))) < 2:
                await asyncio.sleep(0.01)
            raise BatchgenError("no such model")

    with pytest.raises(BatchgenError, match="no such model"):
        submit(make_job(tmp_path, prompts(500), model="wrong", optimize=JOB), Refusing)
    submit(job := make_job(tmp_path, optimize=JOB))
    assert_each_once(job, prompts(500))
    assert {row["model"] for row in rows_of(job)} == {"m"}


def test_replicas_are_asked_for_when_the_ordering_is_nearly_done(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "MODEL_START_S", 1)
    monkeypatch.setattr(stages, "_SLOW_BYTES_PER_S", 1)
    store, stored, stored_at_start, lines = readers._store, [], [], []
    monkeypatch.setattr(readers, "_store", lambda *a: stored.append(time.sleep(0.3)) or store(*a))

    def engine(config):
        stored_at_start.append(len(stored))
        return Echo(config)

    job = make_job(tmp_path, prompts(2300), optimize=JOB)
    submit(job, engine, show=lambda summary: lines.append(progress_line(summary)))
    assert len(stored) == 12 and 6 <= stored_at_start[0] < 12
    waiting = [line for line in lines if "no replica is needed yet" in line]
    assert any("ordering the job (reading, " in line and " s left)" in line for line in waiting)
    assert any("ordering the job (merging, " in line for line in lines)


@pytest.mark.slow
@given(
    st.lists(st.lists(st.text("ab", max_size=4), min_size=1, max_size=25), min_size=1, max_size=4),
    st.integers(1, 12),
    st.integers(2, 5),
    st.integers(60, 3000),
    st.sampled_from(["jsonl", "parquet"]),
)
def test_any_input_comes_out_once_whatever_the_sizes(
    tmp_path_factory, shapes, window, most_segments, group_bytes, suffix
):
    folder = tmp_path_factory.mktemp("job")
    files = [
        [{"id": f"{f}-{n}", "prompt": "".join(c * 70 for c in s) + "?"} for n, s in enumerate(some)]
        for f, some in enumerate(shapes)
    ]
    records = save_files(folder / "in", files, suffix)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW_RECORDS", window)
        patch.setattr(segments, "BLOCK_RECORDS", 2)
        patch.setattr(exchanges, "MAX_SEGMENTS", most_segments)
        patch.setattr(snapshots, "GROUP_BYTES", group_bytes * 5)
        submit(job := make_job(folder, request=GREEDY, optimize=JOB))
    assert_each_once(job, records)
    assert exported_ids(job, folder) == [record["id"] for record in records]


@pytest.mark.slow
def test_a_disk_that_is_too_small_is_named_with_the_size_and_nothing_is_lost(tmp_path, server):
    """The first run's folder is copied out of its small disk, which stands for making room."""
    records = [{"id": str(n), "prompt": text(n, 20_000)} for n in range(300)]
    engine = {"type": "openai", "base_url": server.url}
    job = job_file(tmp_path, records, engine=engine, optimize=JOB)
    out, saved = tmp_path / "out", tmp_path / "saved"
    then_copy = ["sh", "-c", f'"$@"; code=$?; cp -a {out} {saved}; exit $code', "sh"]
    error = finish(start_cli("submit", job, prefix=on_small_disk(out, "4m") + then_copy), 1).stderr
    assert f"no space left in {out}/_state/" in error and "Its disk has 4.0 MiB" in error
    assert "Ordering this job needs about 6." in error
    out.rmdir()
    saved.rename(out)
    ordered = (out / "_state/windows/0001-00000-00000.json").read_bytes()
    finish(start_cli("submit", job))
    assert (out / "_state/windows/0001-00000-00000.json").read_bytes() == ordered
    assert_each_once(job, records)


@pytest.mark.slow
def test_on_ray_and_a_bucket_a_kill_during_the_ordering_repeats_none_of_it(
    tmp_path, minio, bucket, shared_ray
):
    """Its windows are of the real size, and 2,000 files make a group."""
    records = save_files(tmp_path / "in", [[r] for f in questions_by_file(1100, 4) for r in f])
    spec = {"path": f"{bucket}/out", "storage_options": minio}
    engine = {"type": "tests.support.engines:Segfaulting"}
    job = job_file(tmp_path, engine=engine, output=spec)
    output = Output.open(OutputSpec(**spec))
    first = start_cli("submit", job, cwd=ROOT)
    wait_for(lambda: output.storage.files(output.manifests))
    shared_ray.kill_with_replicas(first)
    ordered = output.storage.files(output.manifests)
    assert not output.storage.files(output.results)
    assert "across the whole job" in finish(start_cli("submit", job, cwd=ROOT)).stdout
    assert_each_once(job, records)
    assert set(ordered) <= set(output.storage.files(output.manifests))
    assert len(output.storage.files(output.manifests)) == 3
