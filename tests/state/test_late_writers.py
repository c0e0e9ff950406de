"""An attempt that was thought dead, at the exact moments where it could do harm."""

import msgspec

from batchgen.prepare.work_items import run_work_item
from batchgen.records import Result
from batchgen.render import windows
from batchgen.replica.tasks import OpenTask
from batchgen.state.documents import Snapshot
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.run.test_crash_points import Cutting
from tests.support.in_process import retry, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, write_jsonl


def late_writer(output):
    """The job's only task, run from scratch and not yet published."""
    ledger = Ledger(output)
    ((ref,),) = (manifest.tasks for manifest in ledger.windows())
    task = OpenTask(output, ref, ledger.scope, None)
    task.start()
    task.finish(task.requests, [Result("ok", 0, text="late")] * len(task.requests))
    return task


def test_its_part_does_not_replace_the_first(tmp_path):
    job = make_job(tmp_path, prompts(3))
    submit(job)
    late_writer(Output.open(job.output)).publish()
    assert_each_once(job, prompts(3))


def test_its_journal_is_not_taken_for_a_later_rounds(tmp_path):
    job = make_job(tmp_path, prompts(3))
    submit(job, Cutting)
    late = late_writer(Output.open(job.output))
    late.save(late.take_unsaved())
    retry(job, truncated=True)
    assert_each_once(job, prompts(3))


def test_rows_that_it_publishes_after_a_sync_are_dropped_again(tmp_path):
    job = make_job(tmp_path, prompts(3, "old"))
    submit(job)
    output = Output.open(job.output)
    late = late_writer(output)
    write_jsonl(tmp_path / "in" / "a.jsonl", prompts(2))
    submit(job, sync_input=True)
    output.storage.delete(output.part_url(late.ref.name))
    late.publish()
    assert len(rows_of(job)) == 5
    submit(job)
    assert_each_once(job, prompts(2))


def test_it_adopts_the_windows_of_an_attempt_that_cut_them_elsewhere(tmp_path, monkeypatch):
    job = make_job(tmp_path, prompts(10))
    submit(make_job(tmp_path, output="other"))
    output = Output.open(job.output)
    output.add_snapshot(
        msgspec.json.decode(
            (tmp_path / "other/_state/plans/000001.json").read_bytes(), type=Snapshot
        )
    )
    ledger = Ledger(output)
    first, second = (
        run_work_item(job, output, ledger.scope, ledger.preparation.ready_items()[0])
        for _ in range(2)
    )
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    adopted = [next(first)]
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 5)
    next(second), next(second)
    adopted += first
    assert [manifest.records.get(0, 0) for manifest in adopted] == [2, 5, 3]


def test_a_part_that_it_rewrites_during_a_round_gets_a_second_pass(tmp_path, monkeypatch):
    job = make_job(tmp_path, prompts(3))
    submit(job, Cutting)
    replace, refusals = Disk.replace, [False]
    monkeypatch.setattr(Disk, "replace", lambda *_: refusals.pop() if refusals else replace(*_))
    retry(job, truncated=True)
    assert not refusals and [row["round"] for row in rows_of(job)] == [1, 0, 0]
