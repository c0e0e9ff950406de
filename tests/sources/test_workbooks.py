"""Workbooks, as people save them."""

import json
import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest
import xlsxwriter

from batchgen.errors import BatchgenError
from batchgen.render import windows
from batchgen.sources.shown_cells import shown
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

TICKETS = [["ID", "Body"], ["007", "Late"], [8, "Broken"]]
READ = [{"id": "007", "body": "Late"}, {"id": "8", "body": "Broken"}]


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "a.xlsx")


def job_of(folder, **given):
    return make_job(folder, input={"path": "a.xlsx"} | given, request={"prompt": "{{ body }}"})


def fields(folder, **given):
    submit(job := job_of(folder, **given))
    return [json.loads(row["input"]) for row in rows_of(job)]


@pytest.mark.parametrize(
    "rows",
    [
        TICKETS,
        [["Tickets in March"], [], *TICKETS],
        [[], TICKETS[0], [], TICKETS[1], [None, " "], TICKETS[0], TICKETS[2], []],
    ],
)
def test_titles_blank_rows_and_repeated_headers_change_nothing(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    workbook(tmp_path, Tickets=rows)
    assert fields(tmp_path) == READ


@pytest.mark.parametrize(
    ("value", "pattern", "text"),
    [
        (42, "00000", "00042"),
        (1234, '"T-"000-00', "T-012-34"),
        (123456789012345.0, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.567, "#,##0.00", "1234.567"),
        (0.25, "0%", "25%"),
        (True, "General", "TRUE"),
        (datetime(2026, 3, 4), "mm-dd-yy", "2026-03-04"),
        (date(2026, 3, 4), "dd/mm/yyyy", "04/03/2026"),
        (datetime(2026, 3, 4, 15, 6), r"d\ mmm\ yy h:mm AM/PM", "4 Mar 26 3:06 PM"),
        (time(9, 5, 7), "hh:mm:ss", "09:05:07"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(value, pattern, text):
    assert shown(value, pattern) == text


def test_the_sheet_is_the_one_with_the_jobs_fields(tmp_path):
    workbook(tmp_path, Notes=[["Ask", "the team"]], Tickets=TICKETS, Empty=[])
    assert fields(tmp_path) == READ


def test_several_sheets_that_could_be_meant_are_named(tmp_path):
    workbook(tmp_path, March=[TICKETS[0], [1, "Other"]], April=TICKETS)
    with pytest.raises(BatchgenError, match=r"`March`, `April`.*input\.sheet"):
        fields(tmp_path)
    with pytest.raises(BatchgenError, match="no sheet `May`"):
        fields(tmp_path, sheet="May")
    assert fields(tmp_path, sheet="april") == READ


def test_a_formula_gives_its_stored_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "body"])
        sheet.write(1, 0, "a")
        sheet.write_formula(1, 1, '="La"&"te"', None, "Late")
    assert fields(tmp_path) == [{"id": "a", "body": "Late"}]


def test_a_formula_that_was_never_computed_makes_an_invalid_row(tmp_path):
    workbook(tmp_path, Tickets=[*TICKETS, [9, "=B2"]])
    submit(job := job_of(tmp_path))
    assert [row["status"] for row in rows_of(job)] == ["ok", "ok", "invalid"]
    assert "formula in B4" in rows_of(job)[2]["error_message"]


def inflating(path):
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/filler.xml", "w") as member,
    ):
        for _ in range(257):
            member.write(bytes(1 << 20))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (inflating, "inflates to 257 MiB"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "cut off or damaged"),
        (lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600)), "encrypted"),
    ],
)
def test_a_workbook_that_cannot_be_read_says_why(tmp_path, spoil, cause):
    workbook(tmp_path, Tickets=TICKETS)
    spoil(tmp_path / "a.xlsx")
    with pytest.raises(BatchgenError, match=cause):
        fields(tmp_path)
