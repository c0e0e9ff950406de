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
from batchgen.sources.base import OpenFile
from batchgen.sources.names import FieldNames, normal
from batchgen.sources.registry import named_format
from batchgen.sources.xlsx_files import cells_of_records
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.state.documents import Cursor, InputFile, reading_of
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.opening import storage_for

# A longer text cannot be mistaken for a number or a date.
_MAX_TYPED_CHARS = 100


class Workbook(NamedTuple):
    file: InputFile
    spec: InputSpec  # as the job read it


class Original(NamedTuple):
    value: float | bool  # a date or a time is in days, as Excel counts them
    number_format: str


def input_workbooks(spec: OutputSpec, ledger: Ledger, source: InputSpec | None) -> list[Workbook]:
    """Returns those that the job read, or else those of the first job in its chain."""
    options = source.storage_options if source else spec.storage_options
    seen = {spec.path}
    with suppress(BatchgenError):  # an earlier job may be gone
        while (earlier := _earlier_output(ledger)) and earlier not in seen:
            seen.add(earlier)
            spec = spec.model_copy(update={"path": earlier})
            ledger = Ledger(Output.open(spec))
        settings = Output.open(spec).require_job().settings
        found = []
        for known in ledger.files():
            format_, csv = reading_of(known.snapshot, ledger.snapshots[-1])
            if format_ == "xlsx" or (format_ == "auto" and named_format(known.file.url) == "xlsx"):
                given = InputSpec(
                    path=[known.file.url],
                    sheet=settings.get("input.sheet"),
                    storage_options=options,
                )
                found.append(Workbook(known.file, given.read_as(format_, csv)))
        return found
    return []


def _earlier_output(ledger: Ledger) -> str | None:
    for known in ledger.files():
        if known.file.origin:
            return known.file.url.rpartition("/results/")[0]
    return None


class Originals:
    def __init__(
        self, database: sqlite3.Connection, workbooks: Iterable[Workbook], fields: Iterable[str]
    ) -> None:
        """`fields` are the kept fields. A workbook that can no longer be read is passed over."""
        self._database = database
        self._needs = _KeptFields(fields)
        self._headers: dict[str, str] = {}
        self._typed: set[str] = set()
        self._only_meaning = functools.lru_cache(maxsize=65_536)(self._find_only_meaning)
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
        return self._headers.get(normal(field))

    def find(self, field: str, text: str, place: tuple[str, int] | None) -> Original | None:
        """`place` is the record's file and row, where that is known.

        It tells apart two values that are shown alike, such as 4 March of two years.
        """
        name = normal(field)
        if name not in self._typed or not 0 < len(text) <= _MAX_TYPED_CHARS:
            return None
        query = "SELECT original FROM cells WHERE name = ? AND text = ? AND source = ? AND row = ?"
        if place and (found := self._database.execute(query, (name, text, *place)).fetchone()):
            return _decoded(found[0])
        return self._only_meaning(name, text)

    def _find_only_meaning(self, name: str, text: str) -> Original | None:
        query = "SELECT DISTINCT original FROM cells WHERE name = ? AND text = ?"
        found = [_decoded(row[0]) for row in self._database.execute(query, (name, text))]
        values = {original and original.value for original in found}
        return found[0] if len(values) == 1 else None

    def _cells(self, workbook: Workbook) -> Iterator[tuple[str, str, str, int, str | None]]:
        url = workbook.file.url
        entry = storage_for(url, workbook.spec.storage_options).stat(url)
        if entry is None:
            return
        file = OpenFile(replace(workbook.file, size=entry.size), workbook.spec, self._needs)
        names: dict[str, str] = {}
        for row, (_, cells) in enumerate(cells_of_records(file, Cursor())):
            for header, cell in cells.items():
                if header not in names:
                    names[header] = normal(header)
                    self._headers.setdefault(names[header], header)
                name = names[header]
                if name not in file.wanted or not 0 < len(cell.text) <= _MAX_TYPED_CHARS:
                    continue
                original = None
                if cell.value is not None:
                    self._typed.add(name)
                    original = json.dumps([_as_stored(cell.value), cell.number_format])
                yield name, cell.text, url, row, original


class _KeptFields:
    """Stands for the job, whose fields point a reader to the sheet and the header."""

    takes_failed = False
    sees_any_field = False

    def __init__(self, fields: Iterable[str]) -> None:
        self.names = FieldNames(fields)

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        return names

    def note(self, kind: str, text: str) -> None:
        pass


def _as_stored(value: Any) -> Any:
    from openpyxl.utils.datetime import to_excel

    return to_excel(value) if isinstance(value, date | time | timedelta) else value


def _decoded(original: str | None) -> Original | None:
    return Original(*json.loads(original)) if original else None
