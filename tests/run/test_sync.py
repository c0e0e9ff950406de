"""`--sync-input` sends only the records whose requests changed."""

import json

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from batchgen.run.clean import clean_job
from batchgen.state.output import Output
from tests.support.chains import Script, step, texts_of
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl


@pytest.fixture
def script():
    return Script()


def first_run(job, script):
    submit(job, script)
    script.take()
    script.version = " again"


def test_an_edited_file_costs_its_edits_and_rows_get_their_new_places_and_fields(tmp_path, script):
    records = [one | {"note": "old"} for one in prompts(100)]
    first_run(job := make_job(tmp_path, records), script)
    records[40]["prompt"], records[41]["note"], records[42]["id"] = "edited", "new", "renamed"
    records = [{"id": "first", "prompt": "added", "note": ""}, *records[:98]]
    write_jsonl(tmp_path / "in/a.jsonl", records)
    summary = submit(job, script, sync_input=True)
    assert script.take() == ["added", "edited", "p42"]
    assert (summary.kept_answers, summary.records.ok, summary.exit_code) == (96, 99, 0)
    rows = rows_of(job)
    assert [(row["row"], json.loads(row["input"])) for row in rows] == list(enumerate(records))
    assert [row["id"] for row in rows if "again" in row["text"]] == ["first", "p40", "renamed"]
    assert all(
        row["text"].startswith(one["prompt"]) for row, one in zip(rows, records, strict=True)
    )


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_moved_folder_starts_no_engine(tmp_path, script, has_ids):
    records = prompts(9) if has_ids else [{"prompt": f"p{n}"} for n in range(9)]
    first_run(make_job(tmp_path, records), script)
    (tmp_path / "in").rename(tmp_path / "moved")
    job = make_job(tmp_path, input="moved")
    assert submit(job, pytest.fail, sync_input=True).kept_answers == 9
    assert {row["source"] for row in rows_of(job)} == {str(tmp_path / "moved/a.jsonl")}
    assert texts_of(job) == [f"p{n}/0" for n in range(9)]


def test_a_compacted_table_starts_no_engine(tmp_path, script):
    for n in range(3):
        write_deltalake(tmp_path / "in", pa.Table.from_pylist(prompts(4, f"f{n}-")), mode="append")
    first_run(job := make_job(tmp_path), script)
    before = texts_of(job)
    DeltaTable(tmp_path / "in").optimize.compact()
    assert submit(job, pytest.fail, sync_input=True).kept_answers == 12
    assert texts_of(job) == before and len({row["source"] for row in rows_of(job)}) == 1


def test_a_draw_is_given_once_and_a_failure_is_not_kept(tmp_path, script):
    script.failing = {"bad"}
    records = [{"prompt": "same"}, {"prompt": "same"}, {"prompt": "bad"}]
    request = {"params": {"temperature": 1}}
    first_run(
        job := make_job(tmp_path, records, request=request, retry={"max_attempts": 1}), script
    )
    script.failing = set()
    write_jsonl(tmp_path / "in/a.jsonl", [*records, {"prompt": "same"}])
    submit(job, script, sync_input=True)
    assert script.take() == ["bad", "same"]


def test_answers_are_kept_after_clean(tmp_path, script):
    first_run(job := make_job(tmp_path, prompts(5)), script)
    clean_job(Output.open(job.output))
    write_jsonl(tmp_path / "in/a.jsonl", [*prompts(4), {"id": "p4", "prompt": "edited"}])
    submit(job, script, sync_input=True)
    assert script.take() == ["edited"]


def test_later_steps_run_only_what_changed(tmp_path, script):
    write_jsonl(tmp_path / "in/a.jsonl", prompts(6))
    chain = [
        step(tmp_path, "write", "in", "{{ prompt }}"),
        step(tmp_path, "judge", "write", "J {{ text }}"),
        step(tmp_path, "polish", "judge", "P {{ text }}"),
    ]
    for job in chain:
        submit(job, script)
    script.take()
    write_jsonl(tmp_path / "in/a.jsonl", [{"id": "p5", "prompt": "new"}, *prompts(5)])
    for job in chain:
        submit(job, script, sync_input=True)
    assert script.take() == ["J new/0", "P J new/0/0", "new"]
    assert texts_of(chain[2]) == ["P J new/0/0/0", *(f"P J p{n}/0/0/0" for n in range(5))]
