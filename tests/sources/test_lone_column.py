"""A file of one column may have no header, and its first record must not be lost."""

import pytest

from batchgen.errors import BatchgenError
from batchgen.render import windows
from batchgen.sources.files import list_input
from batchgen.state.documents import Cursor
from tests.sources.test_formats import fields_in, why_unreadable
from tests.sources.test_workbooks import workbook
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of


@pytest.mark.parametrize(
    "lines",
    [
        ["Paris", "London", "Rome"],
        ["great product", "arrived late and broken"],
        ["Write a poem", "Tell me a story"],
        ["Good question", "That is not what I asked"],
        ["user_17", "user_18"],
        ["title", "name", "address"],
        ["東京の天気", "大阪の天気"],
        ["Hello"],
    ],
)
def test_a_first_line_that_is_like_a_record_is_refused(tmp_path, lines):
    path = tmp_path / "a.csv"
    text = "\n".join(lines)
    assert "input.csv.header_row: 0" in why_unreadable(path, text)
    found = fields_in(path, text, csv={"header_row": 0})
    assert [record["column_1"] for record in found] == lines


@pytest.mark.parametrize("name", ["text", "Reviews", "Customer Question", "frage_de", "Frage"])
def test_a_first_line_that_is_like_a_name_is_the_header(tmp_path, name):
    found = fields_in(tmp_path / "a.csv", f"{name}\nWo ist es?\nWas kostet das?\n")
    assert found == [{name: "Wo ist es?"}, {name: "Was kostet das?"}]


def test_a_workbook_is_refused_alike_unless_the_job_names_the_column(tmp_path):
    workbook(tmp_path, Fruit=[["Fruit"], ["Pear"]])
    with pytest.raises(BatchgenError, match="row 1, `Fruit`, may be its header or a record"):
        submit(make_job(tmp_path, input="a.xlsx"))
    submit(job := make_job(tmp_path, input="a.xlsx", request={"prompt": "{{ fruit }}"}, output="b"))
    assert [row["text"] for row in rows_of(job)] == ["re: Pear"]


@pytest.mark.parametrize(
    ("name", "cursor"), [("a.csv", Cursor(0, 1, 2, 11)), ("a.xlsx", Cursor(0, 1))]
)
def test_a_file_that_was_begun_goes_on_under_its_header(tmp_path, name, cursor):
    (tmp_path / "a.csv").write_text("Fruit\nPear\nPlum\n")
    workbook(tmp_path, Fruit=[["Fruit"], ["Pear"], ["Plum"]])
    job = make_job(tmp_path, input=name)
    [window] = windows.read_windows(job, list(list_input(job.input, job.output)), cursor)
    assert [(one.row, one.input) for one in window.all_records()] == [(1, '{"Fruit":"Plum"}')]
