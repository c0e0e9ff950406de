"""What the commands print is true, is said once, and uses the reader's own numbers."""

import openpyxl
import pytest

import batchgen
from batchgen.state.documents import Selection
from tests.support.chains import Script, step_file
from tests.support.in_process import Echo, submit, typed
from tests.support.jobs import cli, job_file, make_job, prompts, write_jsonl


def save_sheet(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


@pytest.mark.parametrize("where", [None, "id != 'a'"])
def test_a_workbooks_row_has_the_number_that_the_sheet_shows(tmp_path, server, where):
    rows = [["Tickets"], [], ["id", "body"], ["a", "Late"], [], ["b", None], ["c", "Lost"]]
    save_sheet(sheet := tmp_path / "a.xlsx", rows)
    job = job_file(
        tmp_path,
        input={"path": "a.xlsx", "where": where},
        request={"prompt": "{{ body }}"},
        engine={"type": "openai", "base_url": server.url},
        output={"path": "out", "max_failed_fraction": 1},
    )
    assert f"row 6 of {sheet}" in typed("plan", job)
    for command in ("submit", "submit", "status"):
        assert f"such as row 6 of {sheet} (id `b`):" in typed(command, job)
    (example,) = batchgen.status(job).error_examples.values()
    assert (example.row, example.sheet_row) == (1, 6)

    save_sheet(sheet, [[], *rows])
    assert f"such as row 7 of {sheet}" in typed("submit", job, "--sync-input")


def test_a_warning_is_printed_once(tmp_path, server):
    records = [{"prompt": "a", "model": "other"}]
    job = job_file(tmp_path, records, engine={"type": "openai", "base_url": server.url})
    done = cli("submit", job)
    warnings = batchgen.status(job).warnings
    assert warnings
    for warning in warnings:
        assert (done.stderr + done.stdout).count(warning) == 1
        assert warning in typed("status", job)


def test_unrelated_jobs_are_not_called_a_chain(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", prompts(2))
    first, second = (step_file(tmp_path, name, "in", "{{ prompt }}") for name in ("a", "b"))
    follower = step_file(tmp_path, "c", "a", "{{ text }}")
    submit(batchgen.load_job(first))
    assert typed("wait", first, second, code=1).endswith("b: not begun\n")
    with pytest.raises(batchgen.BatchgenError, match="b has not begun"):
        batchgen.wait([first, second])

    submit(batchgen.load_job(second))
    submit(batchgen.load_job(follower))
    shown = typed("status", first, second)
    assert "a: succeeded" in shown and "b: succeeded" in shown and "The chain" not in shown
    assert "The chain: succeeded" in typed("status", first, follower)


def test_a_sync_says_how_many_records_were_kept_run_and_dropped(tmp_path):
    def synced():
        return typed("submit", job, "--sync-input", engine=Echo)

    job = job_file(tmp_path, prompts(10))
    write_jsonl(tmp_path / "in/b.jsonl", prompts(5, "b"))
    assert "sync        0 kept, 15 run, 0 dropped" in synced()
    assert "15 kept, 0 run, 0 dropped" in synced()

    edited = {"id": "p6", "prompt": "edited"}
    write_jsonl(tmp_path / "in/a.jsonl", [*prompts(6), edited, *prompts(2, "new")])
    assert "11 kept, 3 run, 4 dropped" in synced()
    assert batchgen.status(job).sync.model_dump() == {"kept": 11, "run": 3, "dropped": 4}

    write_jsonl(tmp_path / "in/a.jsonl", prompts(10))  # four of these get their old answers back
    assert "15 kept, 0 run, 3 dropped" in synced()
    assert " kept, " not in typed("submit", job, engine=Echo)


def test_a_sync_counts_a_retried_record_as_run(tmp_path):
    (engine := Script()).failing.add("p1")
    submit(job := make_job(tmp_path, prompts(3), retry={"max_attempts": 1}), engine)
    sync = submit(job, sync_input=True, retry=Selection()).sync
    assert (sync.kept, sync.run, sync.dropped) == (2, 1, 0)


def test_the_help_says_when_a_chain_goes_on_after_failed_records():
    text = " ".join(typed("submit", "--help").split())
    assert "It goes on after code 3 if a later job takes up the failed rows" in text
