"""Gives the cells of a workbook's sheet that hold something, and the sheet's layout.

openpyxl's public reader pads every row and fills every gap, and knows no merges when it streams.
So its parser is called directly. Import this module only when a workbook is read.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import time
from typing import Any, BinaryIO, NamedTuple
from xml.parsers import expat

import openpyxl
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.functions import fromstring

from batchgen.jsontext import clean
from batchgen.sources import shown_dates
from batchgen.sources.number_formats import sections
from batchgen.sources.shown_cells import shown
from batchgen.sources.streams import blocks

# Its warnings are about styles and extensions, which are not read.
warnings.filterwarnings("ignore", module="openpyxl")

# openpyxl lacks the East Asian and Thai dates, and misspells two other formats.
_LOCAL_DATES = [*range(27, 37), *range(50, 59), *range(71, 82)]
_BUILT_IN_FORMATS = {
    **BUILTIN_FORMATS,
    **dict.fromkeys(_LOCAL_DATES, shown_dates.LOCAL_DATE),
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}
_MAX_COLUMN = 16_384
_MAX_ROW = 2**31

# The values of a parsed cell's `data_type`. The last is batchgen's own.
_NUMBER = "n"
_ISO_DATE = "d"
_ERROR = "e"
_UNCOMPUTED = "uncomputed"


class SheetCell(NamedTuple):
    text: str
    value: Any = None  # a number, a boolean, a date or a time; None for text
    number_format: str = "General"
    is_error: bool = False
    uncomputed: str | None = None  # the address of a formula that has no stored value


class Row(NamedTuple):
    number: int
    cells: dict[int, SheetCell]  # by column, from 1

    def texts(self) -> list[str]:
        """Returns a text for each column, up to the last that has one."""
        filled = (column for column, cell in self.cells.items() if cell.text.strip())
        texts = [""] * max(filled, default=0)
        for column, cell in self.cells.items():
            if column <= len(texts):
                texts[column - 1] = cell.text
        return texts

    def filled_columns(self) -> set[int]:
        return {column for column, cell in self.cells.items() if cell.text.strip()}

    def has_text(self) -> bool:
        return any(cell.text.strip() for cell in self.cells.values())


class Area(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Layout:
    merges: list[Area] = field(default_factory=list)
    hidden_columns: set[int] = field(default_factory=set)
    totals: list[Area] = field(default_factory=list)  # each table's Total Row


def sheets_in(stream: BinaryIO) -> list["Sheet"]:
    book = openpyxl.load_workbook(stream, read_only=True, keep_links=False)
    return [Sheet(sheet) for sheet in book.worksheets]


class Sheet:
    def __init__(self, sheet: Any) -> None:
        self._sheet = sheet
        self._book = sheet.parent
        self.title: str = sheet.title
        self.is_visible: bool = sheet.sheet_state == "visible"
        self._formats: dict[int, str] = {}  # by style

    def rows(self) -> Iterator[Row]:
        """Yields the rows that have any text, or a formula that was never computed."""
        with self._sheet._get_source() as source:
            parser = _Parser(source, self._sheet._shared_strings, data_only=True)
            for number, parsed_cells in parser.parse():
                cells = {
                    parsed["column"]: self._cell(parsed)
                    for parsed in parsed_cells
                    if parsed["value"] is not None or parsed["data_type"] == _UNCOMPUTED
                }
                row = Row(number, cells)
                if row.has_text() or any(cell.uncomputed for cell in cells.values()):
                    yield row

    def _cell(self, parsed: dict[str, Any]) -> SheetCell:
        value = parsed["value"]
        data_type = parsed["data_type"]
        if data_type == _UNCOMPUTED:
            address = f"{get_column_letter(parsed['column'])}{parsed['row']}"
            return SheetCell("", uncomputed=address)
        if isinstance(value, str):
            return SheetCell(clean(unescape(value)), is_error=data_type == _ERROR)
        number_format = self._format_of(parsed["style_id"] or 0)
        is_date, is_duration = _kind_of(number_format)
        if is_date and data_type == _NUMBER:
            with suppress(OverflowError, ValueError):  # a number past the year 9999 stays a number
                moment = from_excel(value, self._book.epoch, timedelta=is_duration)
                text = shown(moment, number_format)
                if number_format == shown_dates.LOCAL_DATE and isinstance(moment, time):
                    number_format = "h:mm:ss"
                return SheetCell(text, moment, number_format)
            number_format = "General"
        elif data_type == _ISO_DATE and (is_duration or not is_date):  # its format does not fit it
            return SheetCell(shown(value, "General"), value, shown_dates.LOCAL_DATE)
        return SheetCell(shown(value, number_format), value, number_format)

    def _format_of(self, style: int) -> str:
        if style not in self._formats:
            format_id = self._book._cell_styles[style].numFmtId
            if format_id < BUILTIN_FORMATS_MAX_SIZE:
                number_format = _BUILT_IN_FORMATS.get(format_id)
            else:
                number_format = self._book._number_formats[format_id - BUILTIN_FORMATS_MAX_SIZE]
            self._formats[style] = number_format or "General"
        return self._formats[style]

    def layout(self) -> Layout:
        """Merges are listed after the cells, so a sheet that has any is parsed to its end."""
        layout = Layout(totals=list(self._totals()))
        has_merges = self._mentions(b"mergeCell")
        reached_cells = False

        def on_element(name: str, attributes: dict[str, str]) -> None:
            nonlocal reached_cells
            tag = name.rpartition(":")[2]
            if tag == "mergeCell":
                layout.merges.append(_area(attributes["ref"]))
            elif tag == "col" and _is_hidden(attributes):
                last = min(int(attributes["max"]), _MAX_COLUMN)
                first = max(int(attributes["min"]), 1)
                layout.hidden_columns.update(range(first, last + 1))
            elif tag == "sheetData":
                reached_cells = True

        parser = expat.ParserCreate()
        parser.StartElementHandler = on_element
        with self._sheet._get_source() as source:
            for block in blocks(source):
                parser.Parse(block)
                if reached_cells and not has_merges:
                    break
        return layout

    def _mentions(self, word: bytes) -> bool:
        """Searches the sheet's XML, which is far quicker than parsing it."""
        tail = b""  # of the block before, as the word may lie across two
        with self._sheet._get_source() as source:
            for block in blocks(source):
                if word in tail + block:
                    return True
                tail = block[-len(word) :]
        return False

    def _totals(self) -> Iterator[Area]:
        archive = self._book._archive
        relations = get_rels_path(self._sheet._worksheet_path)
        if relations not in archive.namelist():
            return
        for relation in get_dependents(archive, relations):
            if relation.Type.endswith("/table"):
                table = fromstring(archive.read(relation.target))
                if int(table.get("totalsRowCount", 0)):
                    area = _area(table.get("ref"))
                    yield area._replace(top=area.bottom)


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Tells a formula with no stored value from an empty cell."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        parsed: dict[str, Any] = super().parse_cell(element)
        lacks_value = parsed["value"] is None and parsed["data_type"] == _NUMBER
        if lacks_value and element.find(FORMULA_TAG) is not None:
            parsed["data_type"] = _UNCOMPUTED
        return parsed


@functools.lru_cache(maxsize=1024)
def _kind_of(number_format: str) -> tuple[bool, bool]:
    """Tells whether it is a format for dates and times, and whether for durations."""
    tokens = sections(number_format)[0]
    return shown_dates.is_date(tokens), shown_dates.is_duration(tokens)


def _area(reference: str) -> Area:
    """A reference to whole columns, such as `A:B`, names no rows, and likewise for whole rows."""
    left, top, right, bottom = range_boundaries(reference)
    return Area(left or 1, top or 1, right or _MAX_COLUMN, bottom or _MAX_ROW)


def _is_hidden(column: dict[str, str]) -> bool:
    return column.get("hidden") in ("1", "true") or float(column.get("width", 1)) == 0
