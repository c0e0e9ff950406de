"""Rows that people add to a table, and that are not records."""

import pytest

from tests.sources.test_formats import fields_in
from tests.sources.test_workbooks import workbook
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

TABLE = [
    ["id", "body", "price"],
    ["", "", "$"],
    ["a", "Late", "5"],
    ["b", "", "6"],
    ["Total", "The oil company", "7"],
    ["Total", "", "18"],
]


def results(folder, name, **given):
    (folder / "a.csv").write_text("".join(",".join(row) + "\n" for row in TABLE))
    workbook(folder, Tickets=TABLE)
    request = {"prompt": "{{ body }} for {{ price }}"}
    submit(job := make_job(folder, input={"path": name} | given, request=request))
    return rows_of(job)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_typed_totals_and_units_are_invalid_and_named(tmp_path, name):
    rows = results(tmp_path, name)
    assert [row["status"] for row in rows] == ["invalid", "ok", "ok", "ok", "invalid"]
    assert "row of units" in rows[0]["error_message"]
    assert "row of totals" in rows[4]["error_message"]


def test_a_job_with_a_filter_decides_for_itself(tmp_path):
    rows = results(tmp_path, "a.csv", where="id == 'Total'")
    assert [row["status"] for row in rows] == ["ok", "ok"]


def test_the_fence_around_a_pasted_table_is_no_record(tmp_path):
    found = fields_in(tmp_path / "a.csv", "```csv\nid,prompt\na,Why?\n```\n")
    assert found == [{"id": "a", "prompt": "Why?"}]
