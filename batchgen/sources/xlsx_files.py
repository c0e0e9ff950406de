"""Reads one sheet of a workbook as a CSV file would be read. Cells are text; errors are null."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from batchgen.errors import BatchgenError, UnreadableFileError, missing_extra, suggest
from batchgen.sources import archives, headers
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.label_rows import label_row_problem
from batchgen.sources.names import normal
from batchgen.state.documents import Cursor

if TYPE_CHECKING:
    from batchgen.sources.sheets import Sheet, SheetCell

_ROWS_TO_CHOOSE_BY = 20
_USUAL_COMPRESSION_RATIO = 3


class Xlsx(Source):
    extensions = ("xlsx", "xlsm")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        is_first = start.row == 0
        for row_number, cells in cells_of_records(file, start):
            fields = {name: None if cell.is_error else cell.text for name, cell in cells.items()}
            size = sum(len(cell.text) for cell in cells.values())
            file.sheet_row = row_number
            problem = _formula_problem(cells) or label_row_problem(file, fields, is_first=is_first)
            yield RawRecord(fields, problem, row_number, size, has_cells=True)
            is_first = False

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return max(1, _USUAL_COMPRESSION_RATIO * file.file.size / record_bytes)


def cells_of_records(file: OpenFile, start: Cursor) -> Iterator[tuple[int, dict[str, "SheetCell"]]]:
    """Yields each record's row number, and its cells by their headers."""
    try:
        from batchgen.sources.sheet_tables import SheetTable
        from batchgen.sources.sheets import sheets_in
    except ImportError:
        raise missing_extra("Reading a workbook", "office") from None
    with _explaining_damage():
        stream = file.reopened().stored
        archives.require_small(stream)
        sheet = _chosen_sheet(file, sheets_in(stream))
        is_resumed = start != Cursor(file=start.file)
        table = SheetTable(file, sheet, is_resumed=is_resumed)
        if start.line:
            yield from table.records(after_line=start.line)
        else:
            yield from table.records(skip=start.row)


def _formula_problem(cells: dict[str, "SheetCell"]) -> str | None:
    for cell in cells.values():
        if cell.uncomputed:
            return (
                f"The formula in {cell.uncomputed} was never computed. "
                "Open the workbook, and save it again."
            )
    return None


def _chosen_sheet(file: OpenFile, sheets: list["Sheet"]) -> "Sheet":
    if file.spec.sheet:
        return _named_sheet(file.spec.sheet, sheets)
    visible = [sheet for sheet in sheets if sheet.is_visible]
    if len(visible) == 1:
        return visible[0]
    wanted = file.wanted - {"id"}  # any sheet may have that
    with_text = []
    with_job_fields = []
    for sheet in visible:
        filled_rows = (row for row in sheet.rows() if row.has_text())
        rows = list(itertools.islice(filled_rows, _ROWS_TO_CHOOSE_BY))
        if rows:
            with_text.append(sheet)
        if any(headers.count_job_fields(row.texts(), wanted) for row in rows):
            with_job_fields.append(sheet)
    candidates = with_job_fields or with_text or sheets[:1]
    if len(candidates) > 1:
        names = ", ".join(f"`{sheet.title}`" for sheet in candidates)
        raise UnreadableFileError(f"any of its sheets {names} could be meant. Set input.sheet")
    chosen = candidates[0]
    if len(with_text) > 1:
        file.note("sheet", f"only the sheet `{chosen.title}` has the job's fields, and is read.")
    return chosen


def _named_sheet(name: str, sheets: list["Sheet"]) -> "Sheet":
    by_title = {sheet.title: sheet for sheet in sheets}
    if name in by_title:
        return by_title[name]
    for sheet in sheets:
        if normal(sheet.title) == normal(name):
            return sheet
    raise UnreadableFileError(
        f"it has no sheet `{name}`.{suggest(name, by_title)} Set input.sheet to one of "
        f"{', '.join(by_title)}"
    )


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:  # openpyxl lets its parsers' own errors through
        raise UnreadableFileError(f"it is damaged, or not a workbook ({error})") from None
