"""Writes a workbook of one sheet. Text is never a formula, a link or a number."""

import math
import tempfile
from collections.abc import Iterable
from datetime import datetime
from typing import IO, Any

import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError, missing_extra
from batchgen.exports.formats.base import Format

_MOST_CHARS = 32_767
_MOST_DIGITS = 15


class Xlsx(Format):
    most_rows = 1_048_575

    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        try:
            import xlsxwriter
        except ImportError:
            raise missing_extra("Writing a workbook", "office") from None
        names = self.columns.for_people
        with tempfile.TemporaryDirectory(prefix="batchgen-") as folder:
            options = {"constant_memory": True, "tmpdir": folder, "remove_timezone": True}
            options |= {"default_date_format": "yyyy-mm-dd hh:mm:ss", "use_zip64": True}
            with xlsxwriter.Workbook(file, options) as book:
                self._sheet = sheet = book.add_worksheet("results")
                sheet.freeze_panes(1, 0)
                sheet.set_column(0, len(names) - 1, 20)
                self._write_row(0, {name: name for name in names})
                rows = (row for table in tables for row in self.columns.rows(table))
                for number, row in enumerate(rows, 1):
                    self.require_room(number)
                    self._write_row(number, {name: row[name] for name in names})

    def _write_row(self, number: int, cells: dict[str, Any]) -> None:
        sheet = self._sheet
        for at, (name, value) in enumerate(cells.items()):
            if isinstance(value, bool):
                sheet.write_boolean(number, at, value)
            elif isinstance(value, datetime):
                sheet.write_datetime(number, at, value)
            elif _keeps_its_digits(value):
                sheet.write_number(
                    number, at, int(value) if isinstance(value, int) else float(value)
                )
            elif value is not None:
                text = jsontext.as_text(value)
                if len(text.encode("utf-16-le")) > 2 * _MOST_CHARS:
                    which = f", with the id {cells['id'][:60]}" if "id" in cells else ""
                    raise UsageError(
                        f"A cell holds {_MOST_CHARS:,} characters, and `{name[:60]}` has "
                        f"{len(text):,} in row {number:,}{which}."
                        "\nNothing was written. Leave it out with --columns, or export as .parquet."
                    )
                if text.startswith("<r>"):  # XlsxWriter would take it for its own markup
                    sheet.write_rich_string(number, at, text[0], text[1], text[2:])
                else:
                    sheet.write_string(number, at, text)


def _keeps_its_digits(value: Any) -> bool:
    """Excel keeps 15 digits. A fraction may lose its last ones, and a whole number may be an id."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return is_number and abs(value) < 10**_MOST_DIGITS
