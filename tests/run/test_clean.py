"""`batchgen clean`, and what still works after it."""

import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.engines import Misconfigured, TryAgain
from batchgen.errors import OutputBusyError, StorageError, UsageError
from batchgen.run.clean import clean_job
from batchgen.run.heartbeat import Heartbeat
from batchgen.state import lease
from batchgen.state.output import Output
from tests.support.faults import Faulty, Memory
from tests.support.in_process import Echo, retry, submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl
from tests.support.server import prompt_of


class FailingOnOnes(Echo):
    async def send(self, request):
        if prompt_of(request.body).endswith("1"):
            raise TryAgain("no")
        return await super().send(request)


def job_with_failures(folder, count=40):
    request = {"system": "CONFIDENTIAL"}
    return make_job(folder, prompts(count), request=request, retry={"max_attempts": 1})


def test_the_requests_go_and_all_but_retry_still_works(tmp_path):
    job, out = job_with_failures(tmp_path), tmp_path / "out"
    before = submit(job, FailingOnOnes), rows_of(job)
    assert list(out.glob("_state/tasks/*"))
    assert "Removed" in CliRunner().invoke(main, ["clean", str(out)]).output
    assert not list(out.glob("_state/tasks/*"))
    assert not any(b"CONFIDENTIAL" in f.read_bytes() for f in out.glob("_state/*/*"))
    assert (batchgen.status(job), rows_of(job)) == before
    for command in ("export", "report"):
        done = CliRunner().invoke(main, [command, str(out), str(tmp_path / f"{command}.jsonl")])
        assert done.exit_code == 0
    assert submit(job, lambda config: pytest.fail("an engine was started")).exit_code == 3
    with pytest.raises(UsageError, match="4 rows cannot be retried"):
        retry(job)

    write_jsonl(tmp_path / "in/b.jsonl", prompts(2, "new"))
    submit(job, FailingOnOnes)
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


def test_a_kill_at_any_operation_leaves_a_job_that_retries_or_says_why_not(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 0.001)
    job, finished = job_with_failures(tmp_path, 20), Memory()
    submit(job, FailingOnOnes, Output(job.output.path, finished))
    counting = Faulty(Memory(finished.objects))
    clean_job(Output(job.output.path, counting))
    outcomes = set()
    for at in range(counting.operations - 1):
        output = Output(job.output.path, store := Memory(finished.objects))
        with pytest.raises(StorageError):
            clean_job(Output(job.output.path, Faulty(store, at)))
        assert store.files(output.results) == finished.files(output.results)
        try:
            outcomes.add(retry(job, Echo, output).records.ok)
        except UsageError:
            outcomes.add("refused")
        clean_job(output)
        assert not store.files(output.tasks)
    assert outcomes == {20, "refused"}
