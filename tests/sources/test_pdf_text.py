"""The model gets what a PDF's reader sees."""

import re

import pypdfium2
import pytest

from batchgen.sources.conversion.process import convert
from tests.support.documents import SCAN, line, write_pdf

PROSE = "".join(
    line(f"The tenant keeps room {number} in good repair, as agreed.", y=760 - 14 * number)
    for number in range(10)
)
LOGO = "q 90 0 0 40 400 740 cm /Picture Do Q "


@pytest.fixture
def converted(tmp_path):
    def read(*pages, **options):
        write_pdf(tmp_path / "a.pdf", *pages, **options)
        return convert((tmp_path / "a.pdf").read_bytes(), "pdf")

    return read


def table(rows):
    return "".join(
        line(text, 72 + 120 * column, 500 - 20 * number)
        for number, row in enumerate(rows)
        for column, text in enumerate(row)
        if text
    )


def column_of(word, text):
    (row,) = [row for row in text.splitlines() if word in row]
    before = row[: row.index(word)]
    return before.count("|") if row.startswith("|") else len(before)


@pytest.mark.parametrize("prose", ["", PROSE], ids=["alone", "under prose"])
@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_value_stays_under_its_heading_beside_an_empty_cell(converted, prose, count):
    rows = [("Day", "Debit", "Credit")]
    for number in range(count):
        amounts = ("", f"{number}5.00") if number % 2 == 0 else (f"{number}5.00", "")
        rows.append((f"{number + 1} May", *amounts))
    text = converted(prose + table(rows)).text
    for _, debit, credit in rows[1:]:
        assert column_of(debit or credit, text) == column_of("Debit" if debit else "Credit", text)


def test_a_forms_values_stand_beside_their_labels(converted):
    fields = {
        "Name": {"FT": "/Tx", "V": "Zoë"},
        "Country": {"FT": "/Ch", "Ff": 1 << 17, "V": "7", "Opt": [["3", "Peru"], ["7", "Chad"]]},
        "Smoker": {"FT": "/Btn", "V": "/Off", "AS": "/Off"},
        "Driver": {"FT": "/Btn", "V": "/Yes", "AS": "/Yes"},
        "Hidden": {"FT": "/Tx", "V": "internal", "F": 2},
    }
    labels = ""
    widgets = []
    for number, (label, field) in enumerate(fields.items()):
        y = 700 - 30 * number
        labels += line(label, y=y + 5)
        widgets.append(field | {"Rect": [200, y, 400, y + 20]})
    text = converted(labels, widgets=widgets).text
    assert text.split() == [
        "Name",
        "Zoë",
        "Country",
        "Chad",
        "Smoker",
        "☐",
        "Driver",
        "☒",
        "Hidden",
    ]


@pytest.mark.parametrize("widgets", [[], [{"FT": "/Tx", "V": "x", "Rect": [0, 0, 50, 20]}]])
def test_a_footnote_mark_does_not_join_its_number(converted, widgets):
    page = "BT /F 12 Tf 72 700 Td (Visitors: 9,310) Tj /F 7 Tf 5 Ts (2) Tj ET"
    assert re.search("9,310(²|<sup>2</sup>)", converted(page, widgets=widgets).text)


def test_columns_of_prose_are_read_one_after_the_other(converted):
    page = "".join(
        line(f"This is line {100 * column + row} of a story that runs on", x, 740 - 13 * row)
        for column, x in enumerate((50, 320), 1)
        for row in range(40)
    )
    text = converted(page + line("9", 300, 20)).text
    assert re.findall(r"\d{3}", text) == [*map(str, range(100, 140)), *map(str, range(200, 240))]


def test_a_lone_number_at_the_foot_of_a_page_is_kept(converted):
    assert "417" in converted(PROSE + line("417", 300, 30)).text


@pytest.mark.parametrize(
    ("page", "is_scan"),
    [
        (SCAN, True),
        (SCAN + line("Scanned at the front desk on 3 May, and checked by the clerk"), True),
        ("/Form Do " + line("Page 2"), True),
        (
            "".join(f"q 600 0 0 80 0 {80 * n} cm /Picture Do Q " for n in range(10)) + line("7"),
            True,
        ),
        (SCAN + "3 Tr " + line("Found by OCR"), False),
        (SCAN + PROSE, False),
        (LOGO + line("Paid"), False),
        ("", False),
    ],
    ids=["scan", "stamp", "in a form object", "strips", "OCR", "background", "logo", "blank"],
)
def test_scans_are_told_from_other_pages(converted, page, is_scan):
    found = converted(PROSE, page, form_object=SCAN)
    assert found.scanned_pages == ((2,) if is_scan else ())
    assert all(text in found.text for text in re.findall(r"\((.*?)\)", page))


def test_a_small_scan_is_told_from_a_sharp_logo(converted):
    receipt = "q 250 0 0 400 50 200 cm /Picture Do Q "
    found = converted(receipt + line("Receipt 4"), LOGO + line("Paid"), pixels=1500)
    assert found.scanned_pages == (1,)


def test_a_scan_whose_ocr_layer_cannot_be_read_is_still_a_scan(converted):
    no_width = "0 Tz " + line("Lost", y=600) * 9
    assert converted(SCAN + "3 Tr " + line("Kept") + no_width).scanned_pages == (1,)
    assert converted(PROSE + "3 Tr " + no_width).scanned_pages == ()


@pytest.mark.parametrize("lines", [1, 300])
def test_bulk_in_a_form_object_is_over_a_limit(converted, lines):
    bulk = "".join(line(f"{n:03}" * (150_000 // lines), y=2 * n) for n in range(lines))
    assert "limit of 200,000" in converted("/Form Do", form_object=bulk).problem


def test_too_many_pages_are_refused(tmp_path):
    document = pypdfium2.PdfDocument.new()
    for _ in range(5001):
        document.new_page(100, 100).close()
    document.save(tmp_path / "a.pdf")
    assert "limit of 5,000" in convert((tmp_path / "a.pdf").read_bytes(), "pdf").problem
