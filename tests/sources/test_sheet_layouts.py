"""Merges, totals, hidden columns, errors and far cells: the job gets what a reader sees."""

import json
import zipfile
from contextlib import contextmanager

import openpyxl
import pytest
import xlsxwriter

from batchgen.render import windows
from batchgen.sources import sheets
from batchgen.sources.files import list_input
from batchgen.state.documents import Cursor
from tests.sources.test_workbooks import fields, job_of, workbook
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of


@contextmanager
def sheet_with(folder, *rows):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        yield sheet


def rewrite(folder, member, old, new):
    with zipfile.ZipFile(folder / "a.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[member]
    members[member] = members[member].replace(old, new)
    with zipfile.ZipFile(folder / "a.xlsx", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def read_from(folder, cursor):
    job = job_of(folder)
    return list(windows.read_windows(job, list(list_input(job.input, job.output)), cursor))


def bodies(found):
    assert not [why for window in found for why in window.unreadable.values()]
    records = (record for window in found for record in window.all_records())
    return [(record.row, json.loads(record.input)["body"]) for record in records]


def test_each_merged_cell_has_the_value(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    rows = [["Team", "Area", "Body"], *([None, None, body] for body in "abcd")]
    with sheet_with(tmp_path, *rows) as sheet:
        sheet.merge_range("A2:B4", "Billing")
    found = fields(tmp_path, where="team == 'Billing' and area == 'Billing'")
    assert [record["body"] for record in found] == ["a", "b", "c"]


def test_a_record_that_is_two_rows_high_is_one_record(tmp_path):
    with sheet_with(tmp_path, [], ["ID", "Body"]) as sheet:
        sheet.merge_range("A1:B1", "Tickets in March")
        sheet.merge_range("A3:A4", "a")
        sheet.merge_range("B3:C4", "Late")
    assert fields(tmp_path) == [{"id": "a", "body": "Late"}]


@pytest.mark.parametrize("prompt", ["{{ body }}", "{{ subject }}"])
def test_a_header_of_two_rows_is_no_record(tmp_path, prompt):
    with sheet_with(tmp_path, [], [None, "Subject", "Lang"], ["Late", "Parcel", "en"]) as sheet:
        sheet.merge_range("A1:A2", "Body")
        sheet.merge_range("B1:C1", "Details")
    submit(job := make_job(tmp_path, input="a.xlsx", request={"prompt": prompt}))
    [kept] = [json.loads(row["input"]) for row in rows_of(job)]
    assert {name.lower(): text for name, text in kept.items()} == {
        "body": "Late",
        "subject": "Parcel",
        "lang": "en",
    }


def test_a_note_merged_beside_the_header_swallows_no_record(tmp_path):
    with sheet_with(tmp_path, ["Body"], ["a"], ["b"], ["c"]) as sheet:
        sheet.merge_range("C1:D3", "Notes")
    assert [record["body"] for record in fields(tmp_path)] == ["a", "b", "c"]


def with_totals(folder):
    with sheet_with(folder) as sheet:
        columns = [{"header": "Body", "total_string": "Total"}]
        columns.append({"header": "Cost", "total_function": "sum"})
        table = {"data": [["a", 1], ["b", 2]], "columns": columns, "total_row": True}
        sheet.add_table("A1:B4", table)
        sheet.write_column("A5", ["c", "d"])


def test_a_tables_row_of_totals_is_no_record(tmp_path):
    with_totals(tmp_path)
    assert [record["body"] for record in fields(tmp_path)] == ["a", "b", "c", "d"]


def test_reading_goes_on_at_the_same_record_past_a_row_of_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 3)
    with_totals(tmp_path)
    first = read_from(tmp_path, Cursor())[0]
    assert bodies([first]) == [(0, "a"), (1, "b"), (2, "c")]
    assert bodies(read_from(tmp_path, first.next)) == [(3, "d")]


@pytest.mark.parametrize(("taken", "rest"), [(1, "bcd"), (2, "cd"), (3, "cd"), (4, "d"), (5, "")])
def test_a_cursor_with_no_line_has_counted_the_row_of_totals(tmp_path, taken, rest):
    with_totals(tmp_path)
    assert bodies(read_from(tmp_path, Cursor(row=taken))) == list(enumerate(rest, taken))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({}, {"body"}),
        ({"where": "salary > 0"}, {"body", "salary"}),
        ({"keep": ["body", "Salary"]}, {"body", "Salary"}),
    ],
)
def test_a_hidden_column_is_kept_only_if_named_and_hidden_rows_run(tmp_path, given, kept):
    with sheet_with(tmp_path, ["Salary", "Bonus", "Body"], [9, 1, "a"], [8, 1, "b"]) as sheet:
        sheet.set_column("A:B", None, None, {"hidden": True})
        sheet.set_row(2, None, None, {"hidden": True})
    assert [set(record) for record in fields(tmp_path, **given)] == [kept, kept]


def test_of_two_columns_with_one_name_the_visible_one_is_read(tmp_path):
    with sheet_with(tmp_path, ["Body", "Body"], ["old", "new"]) as sheet:
        sheet.set_column("A:A", None, None, {"hidden": True})
    assert fields(tmp_path) == [{"body": "new"}]


def test_an_error_is_null_and_text_that_looks_like_one_is_text(tmp_path):
    with sheet_with(tmp_path, ["Body", "Note"], ["a"], ["b", "#N/A"], [None, "c"]) as sheet:
        sheet.write_formula("B2", "=1/0", None, "#DIV/0!")
        sheet.write_formula("A4", "=NA()", None, "#N/A")
    assert [record["Note"] for record in fields(tmp_path)] == [None, "#N/A", "c"]
    assert [row["status"] for row in rows_of(job_of(tmp_path))] == ["ok", "ok", "invalid"]


def test_a_row_of_nothing_but_uncomputed_formulas_is_not_passed_over(tmp_path):
    workbook(tmp_path, Tickets=[["Body"], ["a"], ["=A2"]])
    submit(job := job_of(tmp_path))
    assert [row["status"] for row in rows_of(job)] == ["ok", "invalid"]


def test_an_amount_is_still_a_number(tmp_path):
    book = openpyxl.Workbook()
    for row in ["Body", "Price", "Weight"], ["a", 99, 5], ["b", 1234.5, 5], ["c", 1234.5, 1]:
        book.active.append(row)
    for _, price, weight in book.active.iter_rows(min_row=2):
        price.number_format = '"$"#,##0.00'
        weight.number_format = '0 "kg"'
    book.save(tmp_path / "a.xlsx")
    source = {"path": "a.xlsx", "where": "price > 100 and weight > 2"}
    request = {"prompt": "{{ price }}, {{ weight }}, {{ price * 2 }}"}
    submit(job := make_job(tmp_path, input=source, request=request))
    assert [row["text"] for row in rows_of(job)] == ["re: $1,234.50, 5 kg, 2469.0"]


@pytest.mark.parametrize("format_id", [27, 31, 36, 50, 55, 58])
def test_east_asian_built_in_dates_are_dates(tmp_path, format_id):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "Body")
        sheet.write("A2", 46085, book.add_format({"num_format": 14}))
    rewrite(tmp_path, "xl/styles.xml", b'numFmtId="14"', b'numFmtId="%d"' % format_id)
    assert fields(tmp_path) == [{"body": "2026-03-04"}]


def test_only_cells_that_hold_something_are_worked_on(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["Body", "a", "b"])
        sheet.write_column("XFD1", [None] * 3, book.add_format({"bold": True}))
    member = "xl/worksheets/sheet1.xml"
    rewrite(tmp_path, member, b'<row r="3"', b'<row r="2000000000"')
    rewrite(tmp_path, member, b'"A3"', b'"A2000000000"')
    merge = b'<mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>'
    rewrite(tmp_path, member, b"</sheetData>", b"</sheetData>" + merge)
    texts = []
    monkeypatch.setattr(sheets, "clean", lambda text: texts.append(text) or text)
    assert bodies(read_from(tmp_path, Cursor())) == [(0, "a"), (1, "b")]
    assert texts == ["Body", "a", "b"]


def test_a_far_column_adds_no_fields_between(tmp_path):
    with sheet_with(tmp_path, ["Body"], ["a"]) as sheet:
        sheet.write_column("XFD1", ["Note", "n"])
    assert fields(tmp_path) == [{"body": "a", "Note": "n"}]
