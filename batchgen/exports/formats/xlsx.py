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
from batchgen.exports.formats.base import Format, Options
from batchgen.exports.originals import Original, Originals, Workbook
from batchgen.jsontext import JsonObject
from batchgen.results.scratch import scratch_database
from batchgen.sources.names import normal
from batchgen.state.documents import JobState

_MAX_CHARS = 32_767
_MAX_DIGITS = 15
_LOCAL_DATES = {"mm-dd-yy": 14, "m/d/yy h:mm": 22}


class Xlsx(Format):
    max_rows = 1_048_575
    workbooks: Sequence[Workbook] = ()  # that the job read

    def __init__(self, state: JobState, columns: Columns, options: Options) -> None:
        super().__init__(state, columns, options)
        splits_records = "input.each" in state.settings or "input.chunk" in state.settings
        self._rows_are_records = not (splits_records or columns.is_chained)
        # The field of the input that each column shows.
        self._fields = columns.kept_fields | {"id": state.settings.get("input.id_column", "id")}
        self._formats: dict[str, Any] = {}

    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        try:
            import xlsxwriter
        except ImportError:
            raise missing_extra("Writing a workbook", "office") from None
        with (
            scratch_database() as database,
            tempfile.TemporaryDirectory(prefix="batchgen-") as folder,
        ):
            originals = Originals(database, self.workbooks, self._fields.values())
            options = {
                "constant_memory": True,
                "tmpdir": folder,
                "remove_timezone": True,
                "default_date_format": "yyyy-mm-dd hh:mm:ss",
                "use_zip64": True,
            }
            with xlsxwriter.Workbook(file, options) as self._book:
                self._sheet = self._book.add_worksheet("results")
                self._write_sheet(tables, originals)

    def _write_sheet(self, tables: Iterable[pa.Table], originals: Originals) -> None:
        own_id = self._own_id_column(originals)
        sources = self._sources(own_id)
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(sources) - 1, 20)
        for at, (name, source) in enumerate(sources.items()):
            header = originals.header(self._fields.get(source, ""))
            is_respelt = header and normal(header) == normal(name)
            keeps_name = name in self.columns.renamed or not is_respelt
            self._write_cell(0, at, name if keeps_name else header, name, {})

        rows = (row for table in tables for row in self.columns.whole_rows(table))
        for number, row in enumerate(rows, 1):
            self.require_room(number)
            place = (row["source"], row["row"]) if self._rows_are_records else None
            if own_id and row[own_id]:  # an unreadable record's `id` is only its place
                row["id"] = jsontext.as_text(row[own_id])
            for at, (name, source) in enumerate(sources.items()):
                value = row[source]
                if source in self._fields and isinstance(value, str):
                    value = originals.find(self._fields[source], value, place) or value
                self._write_cell(number, at, value, name, row)

    def _own_id_column(self, originals: Originals) -> str | None:
        """Returns the column that repeats `id`, if the workbook has a column of that name."""
        kept = self.columns.kept_fields
        if normal(self._fields["id"]) != "id" or "custom_id" in kept or not originals.header("id"):
            return None
        return next((column for column, field in kept.items() if normal(field) == "id"), None)

    def _sources(self, own_id: str | None) -> dict[str, str]:
        """Returns the sheet's columns, each with the column of a row that it shows.

        A second id, and the text of a line that could not be parsed, are there only on request.
        """
        columns = self.columns
        left_out = () if columns.is_chosen else (own_id, columns.unparsed_column)
        return {
            name: columns.source_of(name) for name in columns.for_people if name not in left_out
        }

    def _write_cell(self, number: int, at: int, value: Any, name: str, row: JsonObject) -> None:
        sheet = self._sheet
        if isinstance(value, Original):
            if isinstance(value.value, bool):
                sheet.write_boolean(number, at, value.value)
            elif abs(value.value) < 10**_MAX_DIGITS or isinstance(value.value, float):
                sheet.write_number(number, at, value.value, self._format(value.number_format))
            else:
                sheet.write_string(number, at, str(value.value))
        elif isinstance(value, bool):
            sheet.write_boolean(number, at, value)
        elif isinstance(value, datetime):
            sheet.write_datetime(number, at, value)
        elif _keeps_its_digits(value):
            sheet.write_number(number, at, int(value) if isinstance(value, int) else float(value))
        elif value is not None and value != "":
            text = jsontext.as_text(value)
            if len(text.encode("utf-16-le")) > 2 * _MAX_CHARS:
                which = f", with the id {row['id'][:60]}" if row else ""
                raise UsageError(
                    f"A cell holds {_MAX_CHARS:,} characters, and `{name[:60]}` has "
                    f"{len(text):,} in row {number:,}{which}."
                    "\nNothing was written. Leave it out with --columns, or export as .parquet."
                )
            if text.startswith("<r>"):  # XlsxWriter would take it for its own markup
                sheet.write_rich_string(number, at, text[0], text[1], text[2:])
            else:
                sheet.write_string(number, at, text)

    def _format(self, number_format: str) -> Any:
        if number_format not in self._formats:
            # Excel shows a built-in date as the reader's country does, but only by its number.
            given = _LOCAL_DATES.get(number_format, number_format)
            self._formats[number_format] = self._book.add_format({"num_format": given})
        return self._formats[number_format]


def _keeps_its_digits(value: Any) -> bool:
    """Excel keeps 15 digits. A fraction may lose its last ones, and a whole number may be an id."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return is_number and abs(value) < 10**_MAX_DIGITS
