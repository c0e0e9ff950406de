"""Finds again what a job's workbooks held: their headers, and the numbers and dates behind texts.

A result keeps a cell only as the text that the model saw. So the workbooks are read once more, and
a text gets its type back if a cell of its column still shows that text.
"""

import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date, time, timedelta
from typing import Any, NamedTuple

from batchgen.errors import BatchgenError
from batchgen.results.ancestry import output_of_part
from batchgen.sources.base import OpenFile
from batchgen.sources.names import FieldNames, normal
from batchgen.sources.registry import named_format
from batchgen.sources.xlsx_files import cells_of_records
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.state.documents import Cursor, InputFile, reading_of
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.opening import storage_for

# No number or date is shown as a longer text than this.
_MAX_TYPED_CHARS = 100
_CACHED_TEXTS = 65_536


class Workbook(NamedTuple):
    file: InputFile
    spec: InputSpec  # as the job read it


class OriginalCell(NamedTuple):
    value: float | bool  # a date or a time is in days, as Excel counts them
    number_format: str


def input_workbooks(spec: OutputSpec, ledger: Ledger, source: InputSpec | None) -> list[Workbook]:
    """Returns the workbooks that the first job of the chain read, which may be this job itself."""
    storage_options = source.storage_options if source else spec.storage_options
    try:
        first_spec, first_ledger = _first_job(spec, ledger)
        return _workbooks_of(first_spec, first_ledger, storage_options)
    except BatchgenError:  # an earlier job may be gone
        return []


def _first_job(spec: OutputSpec, ledger: Ledger) -> tuple[OutputSpec, Ledger]:
    visited = {spec.path}
    while True:
        url = _earlier_output(ledger)
        if not url or url in visited:
            return spec, ledger
        visited.add(url)
        spec = spec.model_copy(update={"path": url})
        ledger = Ledger(Output.open(spec))


def _earlier_output(ledger: Ledger) -> str | None:
    for state in ledger.files():
        if state.file.origin:
            return output_of_part(state.file.url)
    return None


def _workbooks_of(
    spec: OutputSpec, ledger: Ledger, storage_options: dict[str, Any]
) -> list[Workbook]:
    sheet = Output.open(spec).require_job().settings.get("input.sheet")
    workbooks = []
    for state in ledger.files():
        url = state.file.url
        format_, csv = reading_of(state.snapshot, ledger.snapshots[-1])
        if format_ == "xlsx" or (format_ == "auto" and named_format(url) == "xlsx"):
            source = InputSpec(path=[url], sheet=sheet, storage_options=storage_options)
            workbooks.append(Workbook(state.file, source.read_as(format_, csv)))
    return workbooks


class OriginalCells:
    """Reads the workbooks into a table of the database, and looks up their cells by their texts."""

    def __init__(
        self, database: sqlite3.Connection, workbooks: Iterable[Workbook], fields: Iterable[str]
    ) -> None:
        """`fields` are the kept fields. A workbook that can no longer be read is passed over."""
        self._database = database
        self._kept_fields = _KeptFields(fields)
        # These two go by the `normal` names of the columns.
        self._headers: dict[str, str] = {}
        self._typed_columns: set[str] = set()  # those with any cell that is not text
        self._find_by_text = functools.lru_cache(maxsize=_CACHED_TEXTS)(self._query_by_text)
        database.execute(
            "CREATE TABLE cells (name, text, source, row, original, "
            "PRIMARY KEY (name, text, source, row)) WITHOUT ROWID"
        )
        for workbook in workbooks:
            with suppress(BatchgenError, OSError):
                database.executemany(
                    "INSERT OR IGNORE INTO cells VALUES (?, ?, ?, ?, ?)", self._cells(workbook)
                )

    def header(self, field: str) -> str | None:
        """Returns the field's name as a workbook spells it, if one has such a column."""
        return self._headers.get(normal(field))

    def find(self, field: str, text: str, location: tuple[str, int] | None) -> OriginalCell | None:
        """Returns the cell that was shown as this text. None means that it is to stay text.

        `location` is the record's `source` and `row`, where those are known. It tells apart two
        values that are shown alike, such as 4 March of two years.
        """
        name = normal(field)
        if name not in self._typed_columns or not 0 < len(text) <= _MAX_TYPED_CHARS:
            return None
        if location:
            match = self._database.execute(
                "SELECT original FROM cells WHERE name = ? AND text = ? AND source = ? AND row = ?",
                (name, text, *location),
            ).fetchone()
            if match:
                return _decode(match[0])
        return self._find_by_text(name, text)

    def _query_by_text(self, name: str, text: str) -> OriginalCell | None:
        """Returns a cell only if all that show this text in the column have the same value."""
        query = "SELECT DISTINCT original FROM cells WHERE name = ? AND text = ?"
        cells = [_decode(original) for (original,) in self._database.execute(query, (name, text))]
        values = {cell.value if cell else None for cell in cells}
        return cells[0] if len(values) == 1 else None

    def _cells(self, workbook: Workbook) -> Iterator[tuple[str, str, str, int, str | None]]:
        """Yields the rows of the table `cells`. A cell of text has no `original`."""
        url = workbook.file.url
        entry = storage_for(url, workbook.spec.storage_options).stat(url)
        if entry is None:
            return
        file = OpenFile(replace(workbook.file, size=entry.size), workbook.spec, self._kept_fields)
        normal_names: dict[str, str] = {}  # by header
        for row, (_, cells) in enumerate(cells_of_records(file, Cursor())):
            for header, cell in cells.items():
                if header not in normal_names:
                    normal_names[header] = normal(header)
                    self._headers.setdefault(normal_names[header], header)
                name = normal_names[header]
                if name not in file.wanted or not 0 < len(cell.text) <= _MAX_TYPED_CHARS:
                    continue
                original = None
                if cell.value is not None:
                    self._typed_columns.add(name)
                    original = _encode(cell.value, cell.number_format)
                yield name, cell.text, url, row, original


class _KeptFields:
    """Stands in for the job, whose fields help a reader to find the sheet and its header."""

    takes_failed = False
    sees_any_field = False

    def __init__(self, fields: Iterable[str]) -> None:
        self.names = FieldNames(fields)

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        return names

    def note(self, kind: str, text: str) -> None:
        pass


def _encode(value: Any, number_format: str | None) -> str:
    from openpyxl.utils.datetime import to_excel

    if isinstance(value, date | time | timedelta):
        value = to_excel(value)
    return json.dumps([value, number_format])


def _decode(original: str | None) -> OriginalCell | None:
    return OriginalCell(*json.loads(original)) if original else None
