"""Reads one sheet of a workbook as a CSV file would be read. Every cell is text."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from batchgen.errors import BatchgenError, UnreadableFileError, missing_extra, suggest
from batchgen.jsontext import clean
from batchgen.sources import archives, headers
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.names import normal
from batchgen.sources.shown_cells import shown
from batchgen.state.documents import Cursor

_Row = tuple[int, list[str], str | None]  # its number, its cells, and a formula that has no value

# It speaks of styles and extensions, which are not read.
warnings.filterwarnings("ignore", module="openpyxl")


class Xlsx(Source):
    extensions = ("xlsx", "xlsm")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        with _explaining_damage():
            yield from itertools.islice(_records(file), start.row, None)

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return max(1, 3 * file.file.size / record_bytes)


def _records(file: OpenFile) -> Iterator[RawRecord]:
    header_row = file.spec.csv.header_row
    rows = (row for row in _rows(file, _sheet_of(file)) if row[0] >= (header_row or 0))
    if not (first := list(itertools.islice(rows, headers.SAMPLE_ROWS))):
        return
    at, header = -1, [""] * max(len(cells) for _, cells, _ in first)
    if header_row != 0:
        at = 0 if header_row else headers.header_index([row[:2] for row in first], file.wanted)
        header = first[at][1]
    if header_row is None:
        headers.check_header(file, header, first[at][0], at, ", ")
    names = headers.field_names(header, file.wanted)
    for number, cells, uncomputed in itertools.chain(first[at + 1 :], rows):
        if len(cells) > 1 and cells == header:
            continue
        beyond = (
            (f"column_{n}", cell) for n, cell in enumerate(cells, 1) if n > len(names) and cell
        )
        fields = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")) | dict(
            beyond
        )
        problem = uncomputed and (
            f"The formula in {uncomputed} was never computed. Open the workbook, and save it again."
        )
        yield RawRecord(fields, problem, number, sum(map(len, cells)), has_cells=True)


def _workbook(file: OpenFile, *, computed: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra("Reading a workbook", "office") from None
    archives.require_small(stream := file.reopened().stored)
    return openpyxl.load_workbook(stream, read_only=True, data_only=computed, keep_links=False)


def _sheet_of(file: OpenFile) -> Any:
    sheets = {sheet.title: sheet for sheet in _workbook(file, computed=False).worksheets}
    if named := file.spec.sheet:
        alike = (sheet for title, sheet in sheets.items() if normal(title) == normal(named))
        if sheet := sheets.get(named) or next(alike, None):
            return sheet
        raise UnreadableFileError(
            f"it has no sheet `{named}`.{suggest(named, sheets)} Set input.sheet to one of "
            f"{', '.join(sheets)}"
        )
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    if len(visible) == 1:
        return visible[0]
    starts = {sheet: list(itertools.islice(_rows(file, sheet), 20)) for sheet in visible}
    filled, wanted = [sheet for sheet in visible if starts[sheet]], file.wanted - {"id"}
    fitting = [s for s in filled if any(headers.known_names(row[1], wanted) for row in starts[s])]
    meant = fitting or filled or [*sheets.values()][:1]
    if len(meant) > 1:
        names = ", ".join(f"`{sheet.title}`" for sheet in meant)
        raise UnreadableFileError(f"any of its sheets {names} could be meant. Set input.sheet")
    if len(filled) > 1:
        file.note("sheet", f"only the sheet `{meant[0].title}` has the job's fields, and is read.")
    return meant[0]


def _rows(file: OpenFile, sheet: Any) -> Iterator[_Row]:
    """Yields those that are not blank. The workbook is opened again if it has formulas."""
    from openpyxl.utils.escape import unescape

    computed: Iterator[tuple[int, Any]] | None = None
    for number, row in _numbered(sheet):
        uncomputed = None
        if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
            computed = computed or _numbered(_workbook(file, computed=True)[sheet.title])
            row = next(found for n, found in computed if n == number)
            lacking = (at for at in formulas if row[at].value is None and row[at].data_type == "n")
            uncomputed = next((row[at].coordinate for at in lacking), None)
        cells = [unescape(shown(cell.value, cell.number_format)) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, [clean(cell) for cell in cells], uncomputed


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # many programs write them wrong
    return enumerate(sheet.iter_rows(), 1)


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:  # openpyxl lets its parsers' own errors through
        raise UnreadableFileError(f"it is damaged, or not a workbook ({error})") from None
