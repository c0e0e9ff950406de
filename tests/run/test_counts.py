"""What leaves no row of its own, or no error, still leaves a count."""

import json

import pytest

import batchgen
from batchgen.cli.invocation import Invocation
from batchgen.cli.text import summary_text
from batchgen.render import windows
from batchgen.results import repeated_ids
from batchgen.sources.files import list_input
from batchgen.state.documents import Cursor
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl
from tests.support.offline import COMPLETION_MODEL


@pytest.mark.parametrize("in_memory", [1 << 20, 7])
def test_repeated_ids_are_counted_across_files_and_runs(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(repeated_ids, "_IDS_IN_MEMORY", in_memory)
    job = make_job(tmp_path, prompts(40) + prompts(2))
    assert submit(job).records.repeated_ids == 2
    write_jsonl(tmp_path / "in/b.jsonl", prompts(3))
    assert submit(job).records.repeated_ids == submit(job).records.repeated_ids == 5
    assert "5 rows repeat another's id" in summary_text(batchgen.status(job))
    (tmp_path / "in/b.jsonl").unlink()
    assert submit(job, sync_input=True).records.repeated_ids == 2


def test_empty_lists_are_counted_until_their_file_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    records = [{"all": []}, {"all": ["a", "b", "c"]}, {"all": []}]
    job = make_job(tmp_path, records, input={"path": "in", "each": "all"})
    write_jsonl(tmp_path / "in/b.jsonl", [{"all": []}, {"all": ["d"]}])
    assert submit(job).records.without_items == 3
    (tmp_path / "in/a.jsonl").unlink()
    assert submit(job, sync_input=True).records.without_items == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_window_may_end_among_a_records_items(tmp_path, monkeypatch, name):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 3)
    lists = [list("abcdefg"), [], list("hi"), list("jklm")]
    text = {
        "a.jsonl": "\n".join(json.dumps({"all": one}) for one in lists),
        "a.json": json.dumps([{"all": one} for one in lists]),
        "a.csv": "all\n"
        + "\n".join('"' + json.dumps(one).replace('"', '""') + '"' for one in lists),
    }
    (tmp_path / name).write_text(text[name])
    job, found, cursor = make_job(tmp_path, input={"path": name, "each": "all"}), [], Cursor()
    while cursor:
        window = next(windows.read_windows(job, list_input(job.input, job.output), cursor))
        assert len(window.all_records()) <= 3
        found, cursor = found + window.all_records(), window.next
    assert [(r.row, json.loads(r.input)["item"]) for r in found] == list(enumerate("abcdefghijklm"))
    assert "".join(r.id[-1] for r in found) == "0000000223333"


def test_an_item_does_not_keep_the_nested_list_that_it_is_from(tmp_path):
    records = [{"doc": {"title": "T", "sentences": ["a", "b"]}}]
    submit(job := make_job(tmp_path, records, input={"path": "in", "each": "doc.sentences"}))
    assert [json.loads(row["input"])["doc"] for row in rows_of(job)] == [{"title": "T"}] * 2


def test_a_documents_chunks_share_its_id_and_none_is_blank(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text(f"Invoice 12{' ' * 90}Page 1 of 2")
    (tmp_path / "in/b.txt").write_text(" " * 90)
    source = {"path": "in", "format": "document", "chunk": {"tokens": 32}}
    submit(job := make_job(tmp_path, input=source, model=COMPLETION_MODEL))
    rows = rows_of(job)
    assert [(row["id"][-7:], row["error_code"]) for row in rows] == [
        ("a.txt:0", None),
        ("a.txt:0", None),
        ("b.txt:0", "empty_prompt"),
    ]


def test_suggested_commands_name_the_cluster_that_ran_the_job(tmp_path):
    summary = submit(make_job(tmp_path, [{"prompt": ""}]))
    summary.address = "http://head:8265"
    job = str(tmp_path / "job.yaml")
    assert f"submit {job} --address http://head:8265" in summary_text(summary, Invocation(job))
