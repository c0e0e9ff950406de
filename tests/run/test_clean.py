"""`batchgen clean`, and what still works after it."""

import re

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.engines import Misconfigured, TryAgain
from batchgen.errors import OutputBusyError, StorageError, UsageError
from batchgen.records import InvalidRecord
from batchgen.run.clean import clean_job
from batchgen.run.heartbeat import Heartbeat
from batchgen.state import lease, tables
from batchgen.state.output import Output
from tests.support.faults import Faulty, Memory
from tests.support.in_process import Echo, retry, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, write_jsonl
from tests.support.server import answer, prompt_of


class FailingOnOnes(Echo):
    async def send(self, request):
        if prompt_of(request.body).endswith("1"):
            raise TryAgain("no")
        return await super().send(request)


def job_with_failures(folder, count=40):
    request = {"system": "CONFIDENTIAL"}
    return make_job(folder, prompts(count), request=request, retry={"max_attempts": 1})


def stored_text(out):
    """Tasks are compressed, so a search of their bytes would find nothing whatever they hold."""
    files = [file.read_bytes() for file in out.glob("_state/tasks/*")]
    return b"".join(
        bytes(buffer)
        for data in files
        for column in tables.from_bytes(data).columns
        for chunk in column.chunks
        for buffer in filter(None, chunk.buffers())
    ).decode(errors="replace")


def test_only_the_requests_that_a_retry_needs_are_kept(tmp_path):
    class Mixed(FailingOnOnes):
        async def send(self, request):
            if prompt_of(request.body) == "p2":
                return answer(request.body, finish_reason="length")
            if prompt_of(request.body) == "p3":
                raise InvalidRecord("no")
            return await super().send(request)

    job, out = job_with_failures(tmp_path), tmp_path / "out"
    before = submit(job, Mixed), rows_of(job)
    assert stored_text(out).count("CONFIDENTIAL") == 40
    assert "requests of 6 rows" in CliRunner().invoke(main, ["clean", str(out)]).output
    assert stored_text(out).count("CONFIDENTIAL") == 6
    assert set(re.findall(r'"(p\d+)"', stored_text(out))) == {"p1", "p11", "p21", "p31", "p2", "p3"}
    assert (batchgen.status(job), rows_of(job)) == before
    assert batchgen.export(job, tmp_path / "e.jsonl", format="chat", allow_cut=True) == 35
    assert CliRunner().invoke(main, ["report", str(out), str(tmp_path / "r.html")]).exit_code == 0
    assert submit(job, lambda config: pytest.fail("an engine was started")).exit_code == 3

    assert retry(job).records.ok == 39
    assert clean_job(Output.open(job.output)).kept_requests == 2
    assert retry(job, truncated=True, invalid=True).records.truncated == 0
    assert_each_once(job, prompts(40))
    clean_job(Output.open(job.output))
    assert not list(out.glob("_state/tasks/*"))


def test_a_deleted_part_is_not_made_again_from_what_was_kept(tmp_path):
    submit(job := job_with_failures(tmp_path, 3), FailingOnOnes)
    clean_job(Output.open(job.output))
    for part in tmp_path.glob("out/results/*"):
        if "p1" in pq.read_table(part)["id"].to_pylist():
            part.unlink()
    with pytest.raises(StorageError, match="`batchgen clean` removed"):
        submit(job)


def test_a_folder_that_format_2_cleaned_says_what_cannot_be_retried(tmp_path):
    submit(job := job_with_failures(tmp_path), FailingOnOnes)
    output = Output.open(job.output)
    output.storage.put(f"{output.url}/_state/cleanings/000001", b"{}")
    output.clear(output.tasks)
    assert clean_job(output).kept_requests == 0
    with pytest.raises(UsageError, match="4 rows cannot be retried"):
        retry(job)

    write_jsonl(tmp_path / "in/b.jsonl", prompts(2, "new"))
    submit(job, FailingOnOnes)
    assert clean_job(output).kept_requests == 1
    summary = retry(job)
    assert (summary.records.ok, summary.records.failed) == (38, 4)
    assert "4 rows cannot be retried" in summary.warnings[0]
    (tmp_path / "in/a.jsonl").unlink()
    assert submit(job, sync_input=True).records.total == len(rows_of(job)) == 2


def test_a_job_that_is_unfinished_or_running_is_refused(tmp_path, monkeypatch):
    class Refusing(Echo):
        async def send(self, request):
            raise Misconfigured("no")

    job = make_job(tmp_path, prompts(5))
    output = Output.open(job.output)
    with pytest.raises(Misconfigured):
        submit(job, Refusing)
    with pytest.raises(UsageError, match="not finished"):
        clean_job(output)
    assert submit(job).records.ok == 5
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.05)
    with Heartbeat(output, lease.Lease.acquire(output)), pytest.raises(OutputBusyError):
        clean_job(output)
    assert output.storage.files(output.tasks)


def test_a_kill_at_any_operation_leaves_a_job_that_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 0.001)
    job, finished = job_with_failures(tmp_path, 20), Memory()
    submit(job, FailingOnOnes, Output(job.output.path, finished))
    counting = Faulty(Memory(finished.objects))
    clean_job(Output(job.output.path, counting))
    for at in range(counting.operations - 1):
        output = Output(job.output.path, store := Memory(finished.objects))
        with pytest.raises(StorageError):
            clean_job(Output(job.output.path, Faulty(store, at)))
        assert store.files(output.results) == finished.files(output.results)
        assert retry(job, Echo, output).records.ok == 20
        clean_job(output)
        assert not store.files(output.tasks)
