"""Writes a workbook of one sheet. Text is never a formula, a link or a number.

Fields that came from a workbook get their headers, types and number formats back.
"""

import math
import tempfile
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import IO, Any

import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError, missing_extra
from batchgen.exports.columns import Columns
from batchgen.exports.formats.base import Format, FormatOptions
from batchgen.exports.originals import OriginalCell, OriginalCells, Workbook
from batchgen.jsontext import JsonObject
from batchgen.results.ancestry import splits_records
from batchgen.results.scratch import scratch_database
from batchgen.sources.names import normal
from batchgen.state.documents import JobState

_MAX_CHARS = 32_767  # in a cell, counted in UTF-16
_MAX_DIGITS = 15  # that Excel keeps of a number
_COLUMN_WIDTH = 20
# Excel shows these built-in dates as the reader's country does, but only if they are given by
# their numbers.
_BUILT_IN_FORMATS = {"mm-dd-yy": 14, "m/d/yy h:mm": 22}


class Xlsx(Format):
    max_rows = 1_048_575  # below the header
    workbooks: Sequence[Workbook] = ()  # that the job read

    def __init__(self, state: JobState, columns: Columns, options: FormatOptions) -> None:
        super().__init__(state, columns, options)
        self._rows_are_records = not (splits_records(state) or columns.is_chained)
        # For each column that shows a field of the input, this has that field.
        self._input_fields = dict(columns.kept_fields)
        self._input_fields["id"] = state.settings.get("input.id_column", "id")
        self._cell_formats: dict[str, Any] = {}

    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        try:
            import xlsxwriter
        except ImportError:
            raise missing_extra("Writing a workbook", "office") from None
        with (
            scratch_database() as database,
            tempfile.TemporaryDirectory(prefix="batchgen-") as folder,
        ):
            self._originals = OriginalCells(database, self.workbooks, self._input_fields.values())
            options = {
                "constant_memory": True,
                "tmpdir": folder,
                "remove_timezone": True,
                "default_date_format": "yyyy-mm-dd hh:mm:ss",
                "use_zip64": True,
            }
            with xlsxwriter.Workbook(file, options) as self._book:
                self._sheet = self._book.add_worksheet("results")
                self._write_sheet(tables)

    def _write_sheet(self, tables: Iterable[pa.Table]) -> None:
        second_id = self._second_id_column()
        sheet_columns = self._sheet_columns(second_id)
        self._write_header(sheet_columns)
        row_number = 0
        for table in tables:
            for row in self.columns.whole_rows(table):
                row_number += 1
                self.require_room(row_number)
                # The `id` of an unreadable record is only its place, so the workbook's own wins.
                if second_id and row[second_id]:
                    row["id"] = jsontext.as_text(row[second_id])
                self._write_row(row_number, row, sheet_columns)

    def _second_id_column(self) -> str | None:
        """Returns the column that repeats `id`, if the workbook has a column of that name."""
        kept_fields = self.columns.kept_fields
        ids_are_from_id = (
            normal(self._input_fields["id"]) == "id" and "custom_id" not in kept_fields
        )
        if not (ids_are_from_id and self._originals.header("id")):
            return None
        for column, field in kept_fields.items():
            if normal(field) == "id":
                return column
        return None

    def _sheet_columns(self, second_id: str | None) -> dict[str, str]:
        """Returns the names of the sheet's columns, each with the column of a row that it shows.

        A second id, and the text of a line that could not be parsed, are there only on request.
        """
        names = self.columns.spreadsheet_names
        if not self.columns.is_chosen:
            left_out = (second_id, self.columns.unparsed_column)
            names = [name for name in names if name not in left_out]
        return {name: self.columns.column_shown_as(name) for name in names}

    def _write_header(self, sheet_columns: dict[str, str]) -> None:
        """A column from a workbook is spelt as it was there, unless `--columns` renames it."""
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(sheet_columns) - 1, _COLUMN_WIDTH)
        for index, (name, column) in enumerate(sheet_columns.items()):
            header = name
            original = self._originals.header(self._input_fields.get(column, ""))
            if original and normal(original) == normal(name) and name not in self.columns.renamed:
                header = original
            try:
                self._write_cell(0, index, header)
            except _TooLong as error:
                raise _too_long_error(name, error.chars, "row 0") from None

    def _write_row(self, row_number: int, row: JsonObject, sheet_columns: dict[str, str]) -> None:
        location = (row["source"], row["row"]) if self._rows_are_records else None
        for index, (name, column) in enumerate(sheet_columns.items()):
            value = row[column]
            if column in self._input_fields and isinstance(value, str):
                value = self._originals.find(self._input_fields[column], value, location) or value
            try:
                self._write_cell(row_number, index, value)
            except _TooLong as error:
                where = f"row {row_number:,}, with the id {row['id'][:60]}"
                raise _too_long_error(name, error.chars, where) from None

    def _write_cell(self, row_number: int, index: int, value: Any) -> None:
        if isinstance(value, OriginalCell):
            self._write_original(row_number, index, value)
        elif isinstance(value, bool):
            self._sheet.write_boolean(row_number, index, value)
        elif isinstance(value, datetime):
            self._sheet.write_datetime(row_number, index, value)
        elif _keeps_its_digits(value):
            # A subclass of float would be written as it prints.
            number = int(value) if isinstance(value, int) else float(value)
            self._sheet.write_number(row_number, index, number)
        elif value is not None and value != "":
            self._write_text(row_number, index, jsontext.as_text(value))

    def _write_original(self, row_number: int, index: int, cell: OriginalCell) -> None:
        if isinstance(cell.value, bool):
            self._sheet.write_boolean(row_number, index, cell.value)
        elif isinstance(cell.value, float) or abs(cell.value) < 10**_MAX_DIGITS:
            cell_format = self._cell_format(cell.number_format)
            self._sheet.write_number(row_number, index, cell.value, cell_format)
        else:
            self._sheet.write_string(row_number, index, str(cell.value))

    def _write_text(self, row_number: int, index: int, text: str) -> None:
        if len(text.encode("utf-16-le")) > 2 * _MAX_CHARS:
            raise _TooLong(len(text))
        if text.startswith("<r>"):
            # XlsxWriter would take it for its own markup, unless it comes in fragments.
            self._sheet.write_rich_string(row_number, index, text[0], text[1], text[2:])
        else:
            self._sheet.write_string(row_number, index, text)

    def _cell_format(self, number_format: str) -> Any:
        if number_format not in self._cell_formats:
            num_format = _BUILT_IN_FORMATS.get(number_format, number_format)
            self._cell_formats[number_format] = self._book.add_format({"num_format": num_format})
        return self._cell_formats[number_format]


class _TooLong(Exception):
    """Says that a text does not fit in a cell."""

    def __init__(self, chars: int) -> None:
        self.chars = chars


def _too_long_error(name: str, chars: int, where: str) -> UsageError:
    return UsageError(
        f"A cell holds {_MAX_CHARS:,} characters, and `{name[:60]}` has {chars:,} in {where}.\n"
        "Nothing was written. Leave it out with --columns, or export as .parquet."
    )


def _keeps_its_digits(value: Any) -> bool:
    """Tells whether the value is a number whose whole part Excel holds exactly.

    A fraction may lose its last digits. A longer whole number may be an id, so it is left as text.
    """
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return is_number and abs(value) < 10**_MAX_DIGITS
