"""A later step's rows are known by the records of the chain's first input."""

import shutil

import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.render import windows
from tests.exports.test_choosing import exported
from tests.support.chains import VERDICT, Script, step
from tests.support.in_process import retry, submit
from tests.support.jobs import make_job, write_jsonl
from tests.support.offline import COMPLETION_MODEL


def questions(*ids):
    return [{"id": id_, "question": f"{id_} {n}"} for n, id_ in enumerate(ids)]


def ids_of(job, folder, **options):
    return [row["id"] for row in exported(job, folder, **options)]


def test_every_step_exports_in_the_order_of_the_first_input(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 3)
    steps = [
        step(tmp_path, "one", "in", "{{ question }}", params={"n": 2}),
        step(tmp_path, "two", "one", "{{ item }}", each="texts"),
        step(tmp_path, "three", "two", "{{ text }}"),
    ]
    script = Script()
    script.failing = {"x 1"}
    # The file that comes first is added last, so the parts are in another order.
    for name, ids in (("b", "zxywv"), ("a", "nm")):
        write_jsonl(tmp_path / f"in/{name}.jsonl", questions(*ids))
        for job in steps:
            submit(job, script)
    script.failing = set()
    retry(steps[0], script)
    for job in steps[1:]:
        submit(job, script)
    for job in steps[1:]:
        rows = exported(job, tmp_path, overwrite=True)
        found = [(row["id"], row["item_index"]) for row in rows]
        assert found == [(id_, n) for id_ in "nmzxywv" for n in (0, 1)]

    write_jsonl(tmp_path / "in/b.jsonl", questions(*"yz"))
    submit(steps[0], script, sync_input=True)
    assert sorted(ids_of(steps[2], tmp_path)) == sorted(2 * "nmzxywv")
    for job in steps[1:]:
        submit(job, script)
    assert "".join(ids_of(steps[2], tmp_path)) == "nnmmyyzz"
    shutil.rmtree(tmp_path / "one")
    assert sorted(ids_of(steps[2], tmp_path)) == sorted("nnmmyyzz")


def test_records_that_share_an_id_are_counted_in_each_step_and_kept_apart(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", questions(*"aab"))
    steps = [
        step(tmp_path, "write", "in", "{{ question }}", params={"n": 3}),
        step(tmp_path, "judge", "write", "{{ item }}", each="texts"),
        step(tmp_path, "mark", "judge", "{{ input.item }}", json_schema=VERDICT),
    ]
    assert [submit(job, Script()).records.repeated_ids for job in steps] == [1, 1, 1]
    best = ["a 0/2", "a 1/2", "b 2/2"]
    assert [row["item"] for row in exported(steps[2], tmp_path, best="score")] == best
    batchgen.export(steps[2], f"{tmp_path}/parts/", best="score")
    assert sorted(pq.read_table(tmp_path / "parts")["item"].to_pylist()) == best
    with pytest.warns(UserWarning, match="1 records repeat another's id"):
        assert ids_of(steps[2], tmp_path, best="score", per="id") == ["a", "b"]


@pytest.mark.parametrize(
    "splitting",
    [
        {"each": "pages"},
        {"each": "pages", "keep": ["pages"]},
        {"each": "pages", "chunk": {"field": "item", "tokens": 2}},
        {"chunk": {"field": "pages", "tokens": 4}},
    ],
)
def test_a_records_own_pieces_are_no_repeats(tmp_path, splitting):
    records = [
        {"id": id_, "pages": [f"page one of {n}", f"page two of {n}"]}
        for n, id_ in enumerate("aabca")
    ]
    job = make_job(tmp_path, records, input={"path": "in"} | splitting, model=COMPLETION_MODEL)
    summary = submit(job)
    assert summary.records.ok >= 10
    assert summary.records.repeated_ids == 2
