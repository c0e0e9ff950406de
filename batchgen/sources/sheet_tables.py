"""Finds the table in a sheet: its header, and the cells of each of its records."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator

from batchgen.sources import headers
from batchgen.sources.base import OpenFile
from batchgen.sources.names import normal
from batchgen.sources.sheets import Area, Row, Sheet, SheetCell

_MAX_HEADER_ROWS = 3
_BLANK = SheetCell("")


class SheetTable:
    """Reads the sheet's first rows at once. Its records can then be read one time."""

    def __init__(self, file: OpenFile, sheet: Sheet, *, is_begun: bool) -> None:
        """The header of a file that `is_begun` has been accepted already."""
        self._wanted = file.wanted
        self._layout = sheet.layout()
        header_row = file.spec.csv.header_row
        rows = (row for row in sheet.rows() if row.number >= (header_row or 0))
        first = list(itertools.islice(rows, headers.SAMPLE_ROWS))
        self._rows = itertools.chain(first, rows)

        sample = [(row.number, row.texts()) for row in first if row.has_text()]
        self._header_line = 0
        self._header: list[str] = []
        if sample and header_row != 0:
            at = 0 if header_row else headers.header_index(sample, file.wanted)
            self._header_line, self._header = sample[at]
            if header_row is None and not is_begun:
                below = [texts for _, texts in sample[at + 1 :]]
                headers.check_header(file, self._header, below, self._header_line, at, ", ")
        self._header_end = self._last_header_line(first)
        self._names = self._column_names(first)

    def _last_header_line(self, first: list[Row]) -> int:
        """A header goes on below if some names are merged downwards and others head groups."""
        line = self._header_line
        merges = [area for area in self._layout.merges if area.top == line]
        end = max((area.bottom for area in merges), default=line)
        if end - line >= _MAX_HEADER_ROWS:
            return line
        groups = [area for area in merges if area.right > area.left]
        for row in first:
            if line < row.number <= end:
                for column in row.cells:
                    if not any(area.left <= column <= area.right for area in groups):
                        return line
        return end

    def _column_names(self, first: list[Row]) -> dict[int, str]:
        """A column with no header is left out, unless the job or the first records use it."""
        above = {row.number: row.cells for row in first if row.number <= self._header_end}
        header: dict[int, SheetCell] = {}
        for area in self._layout.merges:
            if area.top < self._header_line <= area.bottom:
                header[area.left] = above.get(area.top, {}).get(area.left, _BLANK)
        for number in range(self._header_line, self._header_end + 1):
            header |= above.get(number, {})
        texts = Row(self._header_line, header).texts()

        named = {column for column, cell in header.items() if cell.text.strip()}
        used = {
            column
            for row in first
            if row.number > self._header_end
            for column, cell in row.cells.items()
            if cell.text.strip()
        }
        width = len(texts) or max(used, default=0)
        names = {}
        for column in self._layout.hidden_columns & named:
            if self._has_visible_duplicate(column, texts):
                texts[column - 1] = ""
        for column, name in enumerate(headers.field_names(texts or [""] * width, self._wanted), 1):
            if column in named or column in used or name in self._wanted:
                names[column] = name
        return names

    def _has_visible_duplicate(self, column: int, texts: list[str]) -> bool:
        """Of two columns with one name, the job means the one that can be seen."""
        name = normal(texts[column - 1])
        if name not in self._wanted:
            return False
        hidden = self._layout.hidden_columns
        return any(normal(text) == name for at, text in enumerate(texts, 1) if at not in hidden)

    def records(
        self, after_line: int = 0, skip: int = 0
    ) -> Iterator[tuple[int, dict[str, SheetCell]]]:
        """Yields each record's row number and its cells by name.

        `skip` counts every row with text below the header, as cursors with no line did.
        """
        merged = _MergedCells(self._layout.merges, self._header_end, sorted(self._names))
        totals: dict[int, list[Area]] = defaultdict(list)
        for area in self._layout.totals:
            totals[area.top].append(area)
        blanks = {name: _BLANK for column, name in self._names.items() if self._is_kept(column)}

        for row in self._rows:
            if row.number <= self._header_line or self._repeats_header(row):
                continue
            filled = merged.fill(row)
            if skip:
                skip -= row.has_text()
                continue
            if row.number <= max(after_line, self._header_end):
                continue
            cells = {column: cell for column, cell in filled.items() if self._is_kept(column)}
            if row.number in totals:
                cells = self._beside(totals[row.number], cells)
            if any(cell.text.strip() or cell.uncomputed for cell in cells.values()):
                yield row.number, blanks | self._by_name(cells)

    def _repeats_header(self, row: Row) -> bool:
        width = len(self._header)
        if width < 2 or row.cells.get(width, _BLANK).text != self._header[-1]:
            return False
        return row.texts() == self._header

    def _name(self, column: int) -> str:
        return self._names.get(column) or f"column_{column}"

    def _is_kept(self, column: int) -> bool:
        is_hidden = column in self._layout.hidden_columns
        return not is_hidden or normal(self._name(column)) in self._wanted

    def _beside(self, totals: list[Area], cells: dict[int, SheetCell]) -> dict[int, SheetCell]:
        """Returns the cells of a longer table that stands beside the one whose totals these are."""
        return {
            column: cell
            for column, cell in cells.items()
            if column in self._names and not any(t.left <= column <= t.right for t in totals)
        }

    def _by_name(self, cells: dict[int, SheetCell]) -> dict[str, SheetCell]:
        return {
            self._name(column): cell
            for column, cell in cells.items()
            if column in self._names or cell.text.strip()
        }


class _MergedCells:
    """Gives each cell of a merge the value of its first. It must see the rows in order."""

    def __init__(self, merges: list[Area], header_end: int, columns: list[int]) -> None:
        self._columns = columns
        self._starting: dict[int, list[Area]] = defaultdict(list)
        for area in merges:
            if area.top > header_end:
                self._starting[area.top].append(area)
        self._open: dict[int, tuple[int, SheetCell]] = {}  # by column: the last row, and the cell

    def fill(self, row: Row) -> dict[int, SheetCell]:
        for area in self._starting.pop(row.number, ()):
            if cell := row.cells.get(area.left):
                start = bisect.bisect_right(self._columns, area.left)
                end = bisect.bisect_right(self._columns, area.right)
                for column in (area.left, *self._columns[start:end]):
                    self._open[column] = area.bottom, cell
        self._open = {at: held for at, held in self._open.items() if held[0] >= row.number}
        return row.cells | {column: cell for column, (_, cell) in self._open.items()}
