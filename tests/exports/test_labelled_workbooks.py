"""A workbook comes back as it went in, with the answers beside it."""

import json
from datetime import datetime, time, timedelta

import openpyxl
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import UsageError
from tests.exports.test_export import Parrot
from tests.support.chains import Script, step
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, prompts, rows_of

HEADER = ["ID", "Body", "Zip", "Price", "Due Date", "Paid", "At", "Took"]
FORMATS = ["General", "General", "00000", '"$"#,##0.00', "d-mmm", "General", "h:mm", "[h]:mm"]
TICKETS = [
    [7, "Late", 42, 12.5, datetime(2025, 3, 4), True, time(9, 5), timedelta(hours=30)],
    ["008", "1984", "00042", 200, datetime(2026, 3, 4, 12), False, None, None],
]


def labelled(folder, rows=TICKETS, **given):
    book = openpyxl.Workbook()
    for row in HEADER, *rows:
        book.active.append(row)
    for row in book.active.iter_rows(min_row=2):
        for cell, number_format in zip(row, FORMATS, strict=True):
            cell.number_format = number_format
    book.save(folder / "a.xlsx")
    job = make_job(folder, input={"path": "a.xlsx"} | given, request={"prompt": "{{ body }}"})
    submit(job, Parrot)
    return job


def exported(job, folder, **options):
    batchgen.export(job, folder / "e.xlsx", **options)
    return [list(row) for row in openpyxl.load_workbook(folder / "e.xlsx").active.values]


def test_a_workbook_keeps_its_headers_types_and_formats(tmp_path):
    header, *rows = exported(labelled(tmp_path), tmp_path)
    assert header[:10] == [*HEADER, "status", "text"]
    assert [row[:8] for row in rows] == TICKETS
    assert [row[9] for row in rows] == ["Late", "1984"]
    first = openpyxl.load_workbook(tmp_path / "e.xlsx").active[2]
    assert [cell.number_format for cell in first[:8]] == FORMATS


def test_chosen_columns_keep_theirs_unless_they_are_renamed(tmp_path):
    job = labelled(tmp_path, keep=["body", "price"])
    found = exported(job, tmp_path, columns="id,body,Cost=price,topic=text")
    assert found[:2] == [["ID", "Body", "Cost", "topic"], [7, "Late", 12.5, "Late"]]


def test_an_exports_filter_compares_amounts_as_numbers(tmp_path):
    found = exported(labelled(tmp_path), tmp_path, columns="id", where="Price > 100")
    assert found == [["ID"], ["008"]]


def test_a_later_step_gives_the_types_back_and_never_guesses_a_date(tmp_path):
    labelled(tmp_path)
    submit(job := step(tmp_path, "reply", "out", "{{ text }}"), Script())
    found = exported(job, tmp_path, columns="id,body,price,due_date")
    assert found[:2] == [["ID", "Body", "Price", "Due Date"], [7, "Late", 12.5, "4-Mar"]]


def test_with_the_input_gone_the_fields_are_text(tmp_path):
    job = labelled(tmp_path)
    (tmp_path / "a.xlsx").unlink()
    assert exported(job, tmp_path, columns="id,price")[1] == ["7", "$12.50"]


def test_an_invalid_row_adds_no_column(tmp_path):
    job = labelled(tmp_path, [[6, "Lost", "=1+1", *[None] * 5], *TICKETS])
    header, invalid, *_ = exported(job, tmp_path)
    assert header[:9] == [*HEADER, "status"]
    assert (invalid[0], invalid[1], invalid[8]) == (6, "Lost", "invalid")


def test_an_unparsed_line_adds_no_column_to_a_workbook(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,lang\na,en\nb,en,extra\n")
    submit(job := make_job(tmp_path, input="a.csv"))
    assert exported(job, tmp_path)[0][:4] == ["id", "prompt", "lang", "status"]
    assert exported(job, tmp_path, columns="raw", status=["invalid"]) == [["raw"], ["b,en,extra"]]


def read_back(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    if path.suffix == ".csv":
        header, *rows = (line.split(",") for line in path.read_text("utf-8-sig").splitlines())
    else:
        header, *rows = openpyxl.load_workbook(path).active.values
    return [{name: cell or None for name, cell in zip(header, row, strict=True)} for row in rows]


@pytest.mark.parametrize("name", ["e.csv", "e.jsonl", "e.parquet", "e.xlsx"])
def test_a_rejected_answer_is_written_only_beside_its_status(tmp_path, name):
    job = make_job(tmp_path, prompts(2), request={"choices": ["p0", "other"]})
    submit(job, Parrot)
    assert [row["error_code"] for row in rows_of(job)] == [None, "bad_output"]
    typed("export", job.output.path, tmp_path / name, "--columns", "id, topic = text")
    assert read_back(tmp_path / name) == [{"id": "p0", "topic": "p0"}, {"id": "p1", "topic": None}]
    batchgen.export(job, tmp_path / name, columns=["state=status", "text"])
    assert read_back(tmp_path / name)[1] == {"state": "failed", "text": "p1"}


def test_every_kind_of_answer_can_be_left_empty(tmp_path):
    submit(job := make_job(tmp_path, prompts(1)), Parrot)
    batchgen.export(job, tmp_path / "e.parquet", columns="text=prompt,all=texts,embedding")
    assert read_back(tmp_path / "e.parquet") == [{"text": "p0", "all": None, "embedding": None}]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [("text=topic", "as in `topic=text`"), ("id,ID=text", "twice"), ("=text", "topic=text")],
)
def test_a_slip_in_a_rename_is_named(tmp_path, columns, cause):
    submit(job := make_job(tmp_path, prompts(1)))
    with pytest.raises(UsageError, match=cause):
        batchgen.export(job, tmp_path / "e.csv", columns=columns)
