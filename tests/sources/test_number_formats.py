"""What a cell's number format makes of its value."""

import json

import pytest
import xlsxwriter

from batchgen.sources.shown_cells import amount_in
from batchgen.state.documents import Cursor
from tests.sources.test_sheet_layouts import read_from

MARCH_4 = 46085
SECOND = 1 / 86400
ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (83.46 * SECOND, "mm:ss.0", "01:23.5"),
        (83.46 * SECOND, 47, "01:23.5"),
        (59.96 * SECOND, "mm:ss.0", "01:00.0"),
        (0.5 + 1.25 * SECOND, "hh:mm:ss.000", "12:00:01.250"),
        (0.5 + 1.75 * SECOND, "h:mm:ss", "12:00:02"),
        (1.5, "[h]:mm", "36:00"),
        (-1.5, "[h]:mm:ss", "-36:00:00"),
        (0.125, "[mm]:ss", "180:00"),
        (0.625, "h:mm A/P", "3:00 P"),
        (MARCH_4, "mmmmm yy", "M 26"),
        (MARCH_4, 'yyyy"年"m"月"d"日"', "2026年3月4日"),
        (MARCH_4, "[$-409]mmmm d, yyyy;@", "March 4, 2026"),
        (MARCH_4, "[$-407]dd.mm.yyyy", "04.03.2026"),
        (MARCH_4, "[$-407]d. mmmm yyyy", "2026-03-04"),
        (MARCH_4, "[$-F800]dddd, mmmm dd, yyyy", "2026-03-04"),
        (MARCH_4, "[$-1060401]d/mm/yyyy", "2026-03-04"),
        (MARCH_4, '[$-411]ggge"年"m"月"d"日"', "2026-03-04"),
        (MARCH_4, "d/m/bbbb", "2026-03-04"),
        (MARCH_4 + 0.5, "yyyy/m/d(aaa)", "2026-03-04 12:00:00"),
        (3_000_000, "yyyy-mm-dd", "3000000"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (1234.567, "$#,##0.00", "$1,234.567"),
        (-5, '"£"0.00', "-£5.00"),
        (-5, '"£"0.00;[Red]"£"0.00', "-£5.00"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$0.00"),
        (12.5, r"#,##0.00\ [$€-407]", "12.50 €"),
        (12, "[$CHF] 00", "CHF 12"),
        (1200, "#,##0 USD", "1,200 USD"),
        (12500, '"$"0.0,"K"', "$12.5K"),
        (2_500_000, '[>=1000000]$0.0,,"M";$0', "$2,500,000"),
        (-1234.5, "#,##0.00_);(#,##0.00)", "-1234.5"),
        (1234.5, "0.00E+00", "1234.5"),
        (1.5, "# ?/?", "1.5"),
    ],
)
def test_a_value_is_read_as_shown_or_else_in_a_plain_form(tmp_path, value, number_format, text):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "Body")
        sheet.write("A2", value, book.add_format({"num_format": number_format}))
    [window] = read_from(tmp_path, Cursor())
    assert [json.loads(record.input)["body"] for record in window.all_records()] == [text]


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("$1,234.50", 1234.5),
        ("$(1,234.50)", -1234.5),
        ("-12.50 €", -12.5),
        ("1.234 €", None),
        ("12,50 €", None),
        ("$12.5K", None),
        ("No 5", None),
    ],
)
def test_an_amount_is_read_back_from_its_text_unless_in_doubt(text, amount):
    assert amount_in(text) == amount
