"""Output folders that earlier releases wrote. They are never written again."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import UsageError
from batchgen.exports.writing import export
from batchgen.render import windows
from batchgen.results.comparing import compare_jobs
from batchgen.results.report import write_report
from batchgen.sources import base
from batchgen.spec.job import Job
from batchgen.state import lease
from batchgen.state.documents import FORMAT_VERSION
from batchgen.storage.disk import Disk
from tests.support.faults import Memory
from tests.support.in_process import Echo, retry, submit
from tests.support.jobs import ROOT, assert_each_once, make_job, prompts, rows_of, write_jsonl
from tests.support.server import prompt_of

SOURCE = "s3://fixture/in/a.jsonl"
RECORDS = prompts(60)


def stored_input():
    data = "".join(f'{{"id": "{r["id"]}", "prompt": "{r["prompt"]}"}}\n' for r in RECORDS)
    return Memory({SOURCE: (data.encode(), "v1")})


def job_at(output):
    return Job(input=SOURCE, model="m", output=str(output), engine={"max_concurrency": 1})


@pytest.fixture(autouse=True)
def input_in_a_bucket(monkeypatch):
    for module in (base, windows):
        monkeypatch.setattr(module, "storage_for", lambda *_: stored_input())


def copy_of(name, tmp_path):
    return job_at(shutil.copytree(ROOT / "tests/fixtures/format-1" / name, tmp_path / "out"))


def test_a_half_finished_job_resumes_where_it_stopped(tmp_path):
    job, sent = copy_of("half-finished", tmp_path), []

    class Counting(Echo):
        async def send(self, request):
            sent.append(prompt_of(request.body))
            return await super().send(request)

    assert (batchgen.status(job).state, len(rows_of(job))) == ("interrupted", 16)
    assert submit(job, Counting).exit_code == 0
    assert_each_once(job, RECORDS)
    assert export(job.output, str(tmp_path / "answers.jsonl")) == 60
    assert len(sent) == 1 + 60 - 20  # the warm-up, less 16 rows in a part and 4 in the journal


def test_a_finished_job_is_read_exported_and_retried(tmp_path):
    job = copy_of("finished", tmp_path)
    assert batchgen.status(job).records.ok == 60
    assert_each_once(job, RECORDS)
    assert export(job.output, str(tmp_path / "answers.csv")) == 60
    before = rows_of(job)
    assert [r.records for r in submit(job).rounds] == [2]
    retry(job, truncated=True)
    changed = [
        (new["id"], new["round"])
        for old, new in zip(before, rows_of(job), strict=True)
        if old != new
    ]
    assert changed == [("p1", 2)]


def test_a_job_without_score_columns_is_reported_and_compared(tmp_path):
    job = copy_of("finished", tmp_path)
    write_report(job.output, str(page := tmp_path / "report.html"))
    assert "re: p0" in page.read_text() and "score:" not in page.read_text()
    assert compare_jobs(job.output, job.output).agree == 60


def test_an_old_job_keeps_its_columns_and_feeds_a_new_one(tmp_path, monkeypatch):
    submit(job := copy_of("half-finished", tmp_path))
    schemas = {tuple(pq.read_schema(part).names) for part in tmp_path.glob("out/results/*")}
    assert schemas == {tuple(rows_of(job)[0])} and "score" not in rows_of(job)[0]
    monkeypatch.undo()
    later = make_job(tmp_path, input="out", output="next", request={"prompt": "{{ input.prompt }}"})
    submit(later)
    assert_each_once(later, RECORDS)


def test_new_files_are_ordered_as_a_whole_and_the_format_is_raised_first(tmp_path, monkeypatch):
    job, added = copy_of("half-finished", tmp_path), prompts(20, "new")
    write_jsonl(path := tmp_path / "added.jsonl", added)
    job = Job(input=[SOURCE, str(path)], model="m", output=job.output, optimize={"order": "job"})
    for module in (base, windows):
        monkeypatch.setattr(
            module, "storage_for", lambda url, _: stored_input() if url == SOURCE else Disk()
        )
    stored = tmp_path / "out/_state/job.json"
    assert json.loads(stored.read_text())["format_version"] == 1
    assert submit(job).ordering.mode == "job"
    assert json.loads(stored.read_text())["format_version"] == FORMAT_VERSION
    assert_each_once(job, RECORDS + added)
    export(job.output, str(tmp_path / "e.jsonl"))
    lines = (tmp_path / "e.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == [r["id"] for r in RECORDS + added]


def format_2(name, tmp_path, monkeypatch, url, data):
    """Its run was killed with two windows read: 16 rows in a part, and 4 in the journal."""
    store = Memory({url: (data, "v1")})
    for module in (base, windows):
        monkeypatch.setattr(module, "storage_for", lambda *_: store)
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    return str(shutil.copytree(ROOT / "tests/fixtures/format-2" / name, tmp_path / "out"))


class Noting(Echo):
    sent = None

    async def send(self, request):
        self.sent.append(prompt_of(request.body))
        return await super().send(request)


def test_a_half_finished_job_of_format_2_resumes(tmp_path, monkeypatch):
    data = stored_input().read(SOURCE)
    output = format_2("half-finished", tmp_path, monkeypatch, SOURCE, data)
    job = Job(input=SOURCE, model="m", request={"params": {"api_key": "sk-renewed"}}, output=output)
    monkeypatch.setattr(Noting, "sent", [])
    summary = submit(job, Noting)
    assert_each_once(job, RECORDS)
    assert len(Noting.sent) == 1 + 60 - 20
    assert summary.engines == [{"engine.type": "vllm"}]


def format_3(name, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    monkeypatch.setattr(Noting, "sent", [])
    return str(shutil.copytree(ROOT / "tests/fixtures/format-3" / name, tmp_path / "out"))


def test_a_half_finished_job_of_format_3_resumes(tmp_path, monkeypatch):
    """Its run was killed with 16 rows in a part, and 4 in the journal."""
    job = job_at(format_3("half-finished", tmp_path, monkeypatch))
    assert submit(job, Noting).exit_code == 0
    assert_each_once(job, RECORDS)
    assert sorted(Noting.sent) == sorted(["Hi", *(one["prompt"] for one in RECORDS[20:])])


def test_a_half_finished_program_of_format_3_keeps_its_replies(tmp_path, monkeypatch):
    """Its run was killed with 20 records done, and 28 more after their first reply."""
    output = format_3("program", tmp_path, monkeypatch)
    shutil.copy(ROOT / "tests/fixtures/format-3/dialogue.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    job = Job(input=SOURCE, model="m", request={"program": "dialogue:main"}, output=output)
    assert submit(job, Noting).exit_code == 0
    assert [row["text"] for row in rows_of(job)] == [f"re: RE: P{n}" for n in range(60)]
    firsts = [f"p{n}" for n in range(48, 60)]
    seconds = [f"RE: P{n}" for n in range(20, 60)]
    assert sorted(Noting.sent) == sorted(["Hi", *firsts, *seconds])


@pytest.mark.parametrize("name", ["guessed-encoding", "named-encoding"])
def test_a_half_read_file_in_another_encoding_goes_on_once_that_is_named(
    tmp_path, monkeypatch, name
):
    url, records = (
        "s3://fixture/in/a.csv",
        [{"id": f"p{n}", "prompt": f"café {n}"} for n in range(60)],
    )
    text = "id,prompt\n" + "".join(f"{r['id']},{r['prompt']}\n" for r in records)
    output = format_2(name, tmp_path, monkeypatch, url, text.encode("cp1252"))
    monkeypatch.setattr(Noting, "sent", [])

    def job(encoding):
        return Job(input={"path": url, "csv": {"encoding": encoding}}, model="m", output=output)

    with pytest.raises(UsageError, match=r"input\.csv\.encoding"):
        submit(job(None), Noting)
    with pytest.raises(UsageError, match="read otherwise"):
        submit(job("cp1251"), Noting)
    Noting.sent.clear()
    for _ in range(2):
        assert submit(job("cp1252"), Noting).exit_code == 0
    assert_each_once(job(None), records)
    assert not {record["prompt"] for record in records[:20]} & set(Noting.sent)
