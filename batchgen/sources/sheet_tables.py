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
    """Finds the header as it is made. `records` then reads the rest, and can be called once."""

    def __init__(self, file: OpenFile, sheet: Sheet, *, is_resumed: bool) -> None:
        """If reading `is_resumed`, the header was accepted before, and is not checked again."""
        self._wanted = file.wanted
        self._layout = sheet.layout()
        header_row = file.spec.csv.header_row
        rows = (row for row in sheet.rows() if row.number >= (header_row or 0))
        first_rows = list(itertools.islice(rows, headers.SAMPLE_ROWS))
        self._rows = itertools.chain(first_rows, rows)

        sample = [(row.number, row.texts()) for row in first_rows if row.has_text()]
        self._header_line = 0
        self._header: list[str] = []
        if sample and header_row != 0:
            index = 0 if header_row else headers.header_index(sample, file.wanted)
            self._header_line, self._header = sample[index]
            if header_row is None and not is_resumed:
                headers.check_header(
                    file,
                    self._header,
                    below=[texts for _, texts in sample[index + 1 :]],
                    line=self._header_line,
                    line_word="row",
                    title_rows=index,
                    delimiter=", ",
                )
        self._header_end = self._last_header_line(first_rows)
        self._names = self._column_names(first_rows)

    def _last_header_line(self, first_rows: list[Row]) -> int:
        """A header has several rows if some names are merged downwards, and others head groups.

        Every cell in its lower rows must then be under the name of a group.
        """
        line = self._header_line
        merges = [area for area in self._layout.merges if area.top == line]
        end = max((area.bottom for area in merges), default=line)
        if end - line >= _MAX_HEADER_ROWS:
            return line
        groups = [area for area in merges if area.right > area.left]
        lower_rows = [row for row in first_rows if line < row.number <= end]
        for row in lower_rows:
            for column in row.cells:
                if not any(area.left <= column <= area.right for area in groups):
                    return line
        return end

    def _column_names(self, first_rows: list[Row]) -> dict[int, str]:
        """A column with no header is left out, unless the job or the first records use it."""
        header = Row(self._header_line, self._header_cells(first_rows))
        named = header.filled_columns()
        used: set[int] = set()
        for row in first_rows:
            if row.number > self._header_end:
                used |= row.filled_columns()

        texts = header.texts()
        for column in self._layout.hidden_columns & named:
            if self._has_visible_duplicate(column, texts):
                texts[column - 1] = ""
        if not texts:  # there is no header
            texts = [""] * max(used, default=0)

        names = {}
        for column, name in enumerate(headers.field_names(texts, self._wanted), 1):
            if column in named or column in used or name in self._wanted:
                names[column] = name
        return names

    def _header_cells(self, first_rows: list[Row]) -> dict[int, SheetCell]:
        """Returns each column's lowest cell in the header, or one that is merged down into it."""
        by_line = {row.number: row.cells for row in first_rows if row.number <= self._header_end}
        cells: dict[int, SheetCell] = {}
        for area in self._layout.merges:
            if area.top < self._header_line <= area.bottom:
                cells[area.left] = by_line.get(area.top, {}).get(area.left, _BLANK)
        for line in range(self._header_line, self._header_end + 1):
            cells |= by_line.get(line, {})
        return cells

    def _has_visible_duplicate(self, column: int, texts: list[str]) -> bool:
        """Of two columns with one name, the job means the one that can be seen."""
        name = normal(texts[column - 1])
        if name not in self._wanted:
            return False
        hidden = self._layout.hidden_columns
        visible = (text for number, text in enumerate(texts, 1) if number not in hidden)
        return name in map(normal, visible)

    def records(
        self, after_line: int = 0, skip: int = 0
    ) -> Iterator[tuple[int, dict[str, SheetCell]]]:
        """Yields each record's row number and its cells by name.

        `skip` is for a stored cursor that has no line. It counts every row with text below the
        header, even one that is no record.
        """
        merged = _MergedCells(self._layout.merges, self._header_end, sorted(self._names))
        totals: dict[int, list[Area]] = defaultdict(list)  # by row
        for area in self._layout.totals:
            totals[area.top].append(area)
        blanks = {name: _BLANK for column, name in self._names.items() if self._is_kept(column)}

        for row in self._rows:
            if row.number <= self._header_line or self._repeats_header(row):
                continue
            filled = merged.fill(row)
            if skip:
                if row.has_text():
                    skip -= 1
                continue
            if row.number <= max(after_line, self._header_end):
                continue
            cells = {column: cell for column, cell in filled.items() if self._is_kept(column)}
            if row.number in totals:
                cells = self._without_totals(cells, totals[row.number])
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

    def _without_totals(
        self, cells: dict[int, SheetCell], totals: list[Area]
    ) -> dict[int, SheetCell]:
        """Drops a table's totals from a row. A longer table beside it may have a record there."""
        kept = {}
        for column, cell in cells.items():
            is_total = any(area.left <= column <= area.right for area in totals)
            if column in self._names and not is_total:
                kept[column] = cell
        return kept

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
        self._by_top_row: dict[int, list[Area]] = defaultdict(list)
        for area in merges:
            if area.top > header_end:
                self._by_top_row[area.top].append(area)
        # For each column that is inside a merge now: the merge's last row, and its value.
        self._open: dict[int, tuple[int, SheetCell]] = {}

    def fill(self, row: Row) -> dict[int, SheetCell]:
        for area in self._by_top_row.pop(row.number, ()):
            if cell := row.cells.get(area.left):
                # A merge may be thousands of columns wide, so only the named ones are filled.
                start = bisect.bisect_right(self._columns, area.left)
                end = bisect.bisect_right(self._columns, area.right)
                for column in (area.left, *self._columns[start:end]):
                    self._open[column] = area.bottom, cell
        cells = dict(row.cells)
        for column, (last_row, cell) in list(self._open.items()):
            if last_row < row.number:
                del self._open[column]
            else:
                cells[column] = cell
        return cells
