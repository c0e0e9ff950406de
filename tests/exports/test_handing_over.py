"""Chosen columns, workbooks and Delta tables."""

import json

import openpyxl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import batchgen
from batchgen.errors import UsageError
from batchgen.exports.formats.xlsx import Xlsx
from batchgen.sources.tables.delta import delta_options
from tests.exports.test_export import Parrot
from tests.support.chains import Script, step
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, prompts, write_jsonl


def finished(folder, records, **sections):
    folder.mkdir(exist_ok=True)
    submit(job := make_job(folder, records, **sections), Parrot)
    return job


def test_only_the_named_columns_in_their_order(tmp_path):
    job = finished(tmp_path, prompts(3))
    options = "--columns", "Text, id", "--where", "prompt != 'p1'"
    typed("export", job.output.path, tmp_path / "a.csv", *options)
    assert (tmp_path / "a.csv").read_text("utf-8-sig").split() == ["text,id", "p0,p0", "p2,p2"]
    for columns, cause in (["txet"], "Did you mean `text`"), (["id", "id"], "twice"):
        with pytest.raises(UsageError, match=cause):
            batchgen.export(job, tmp_path / "b.csv", columns=columns)
    assert not (tmp_path / "b.csv").exists()


def test_a_system_turn_takes_the_place_of_the_jobs_own(tmp_path):
    job = finished(tmp_path, prompts(1), request={"system": "Own"})
    batchgen.export(job, tmp_path / "a.jsonl", format="chat", system="For {{ id }}")
    messages = json.loads((tmp_path / "a.jsonl").read_text())["messages"]
    assert [one["content"] for one in messages] == ["For p0", "p0", "p0"]


def test_a_chains_columns_are_named_for_their_steps(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", [{"id": "a", "text": "t"}])
    for name, source in ("draft", "in"), ("edit", "draft"), ("final", "edit"):
        submit(job := step(tmp_path, name, source, "{{ text }}"), Script())
    batchgen.export(job, tmp_path / "a.jsonl", columns="input_text,draft_text,edit_text,text")
    row = json.loads((tmp_path / "a.jsonl").read_text())
    assert list(row.values()) == ["t", "t/0", "t/0/0", "t/0/0/0"]


def test_in_a_workbook_text_stays_text_and_long_ids_keep_their_digits(tmp_path):
    texts = ["=1+1", "{=A1}", "007", "http://127.0.0.1/", "<r>x</r>", "+1", "Café 😀\nline"]
    records = [{"prompt": text, "order": 2**62 + 1, "count": 3} for text in texts]
    batchgen.export(finished(tmp_path, records), tmp_path / "a.xlsx", columns="text,order,count")
    _, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    assert [[cell.value for cell in row] for row in rows] == [[t, str(2**62 + 1), 3] for t in texts]
    assert {(row[0].data_type, row[0].hyperlink) for row in rows} == {("s", None)}


def test_what_a_sheet_cannot_hold_is_refused(tmp_path, monkeypatch):
    job = finished(tmp_path, [*prompts(2), {"id": "long", "prompt": "x" * 32_768}])
    with pytest.raises(UsageError, match="32,768 in row 3, with the id long"):
        batchgen.export(job, tmp_path / "a.xlsx")
    monkeypatch.setattr(Xlsx, "max_rows", 2)
    for where in (None, "status == 'ok'"):
        with pytest.raises(UsageError, match="A sheet holds 2 rows"):
            batchgen.export(job, tmp_path / "a.xlsx", columns="id", where=where)
    assert not (tmp_path / "a.xlsx").exists()


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_each_delta_export_is_one_commit_that_equals_the_job(tmp_path, store, request):
    url, options = str(tmp_path / "table"), {}
    if store == "s3":
        url, options = request.getfixturevalue("bucket") + "/t", request.getfixturevalue("minio")
    job = finished(tmp_path, prompts(3), output={"path": "out", "storage_options": options})
    for version, records in enumerate([prompts(3), prompts(2) + prompts(2, "q")]):
        write_jsonl(tmp_path / "in/a.jsonl", records)
        submit(job, Parrot, sync_input=True)
        assert batchgen.export(job, url, format="delta") == len(records)
        table = DeltaTable(url, storage_options=delta_options(url, options))
        assert table.version() == version
        assert table.to_pyarrow_dataset().to_table(columns=["id", "prompt"]).to_pylist() == records


def test_anothers_table_is_left_alone(tmp_path):
    mine, other = finished(tmp_path / "a", prompts(1)), finished(tmp_path / "b", prompts(2))
    write_deltalake(tmp_path / "sales", pa.table({"sum": [1]}))
    batchgen.export(other, tmp_path / "theirs", format="delta")
    for name in ("sales", "theirs"):
        with pytest.raises(UsageError, match="not this job's export"):
            batchgen.export(mine, tmp_path / name, format="delta")
        assert DeltaTable(tmp_path / name).version() == 0
    with pytest.raises(UsageError, match="holds other files"):
        batchgen.export(mine, tmp_path / "b/in", format="delta")
