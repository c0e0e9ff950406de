"""Caches what a survey has fetched and parsed of one file, within a budget for all files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from batchgen.render.renderer import Renderer
from batchgen.render.selection import Selector
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import read_records
from batchgen.sources.streams import BLOCK_BYTES
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.base import Storage
from batchgen.survey.record import SurveyedRecord

MAX_FETCHED_BYTES = 32 << 20
MAX_PARSED_BYTES = 32 << 20
# These two are for each file. Six ranges hold its start, or Parquet's footer and first rows.
_MAX_RANGES = 6
_MAX_RECORDS = 1000
_RECORD_OVERHEAD_BYTES = 1000


@dataclass
class Budget:
    bytes_left: int

    def take(self, size: int) -> bool:
        if size > self.bytes_left:
            return False
        self.bytes_left -= size
        return True


@dataclass(frozen=True)
class _Selection:
    """Holds the records that were selected from one record, and `extra_rows` after them."""

    records: list[SurveyedRecord]
    extra_rows: int


class FileCache:
    """Reads a file only as far as it is asked to, and never parses a cached record again.

    It is also its source's `Needs`, so that files that are read at once keep their notes apart.
    """

    def __init__(
        self, job: Job, renderer: Renderer, file: InputFile, fetched: Budget, parsed: Budget
    ) -> None:
        self.file = file
        self.notes: dict[str, str] = {}
        self.names = renderer.names
        self.takes_failed = renderer.takes_failed
        self.sees_any_field = renderer.sees_any_field
        self._job = job
        self._renderer = renderer
        self._fetched = fetched
        self._parsed = parsed
        self._ranges: list[tuple[int, bytes]] = []
        self._records: list[SurveyedRecord] = []
        self._selections: list[_Selection] = []
        self._cursor: Cursor | None = Cursor()  # after the cached records; None at the file's end

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        return self._renderer.fields_needed(names, source)

    def note(self, kind: str, text: str) -> None:
        self.notes.setdefault(kind, text)

    def open(self, block_bytes: int) -> OpenFile:
        opened = OpenFile(self.file, self._job.input, self, block_bytes=block_bytes)
        cache = _RangeCache(opened.storage, self._ranges, self._fetched)
        opened.storage = cast(Storage, cache)  # a source only reads
        return opened

    def records(self, block_bytes: int = BLOCK_BYTES) -> Iterator[SurveyedRecord]:
        """Yields the records before selection. Raises UnreadableFileError at any damage."""
        yield from self._records
        if self._cursor is None:
            return
        opened = self.open(block_bytes)
        row = self._cursor.row
        for raw in read_records(opened, self._cursor):
            record = SurveyedRecord(raw, self.file.url, row, self._renderer)
            is_next = row == len(self._records) and row < _MAX_RECORDS
            row += 1
            if is_next and self._parsed.take(raw.size + _RECORD_OVERHEAD_BYTES):
                self._records.append(record)
                line, offset = opened.position()
                self._cursor = Cursor(row=row, line=line, offset=offset)
            yield record
        if row == len(self._records):
            self._cursor = None

    def selected(self) -> Iterator[SurveyedRecord]:
        """Yields what `input.where`, `each` and `chunk` make of the records. Draws no sample."""
        unsampled = self._job.input.model_copy(update={"sample": None})
        job = self._job.model_copy(update={"input": unsampled})
        selector = Selector(job, self._renderer, self.file)
        for record in self.records():
            if record.row < len(self._selections):
                selection = self._selections[record.row]
                selector.extra_rows = selection.extra_rows
                yield from selection.records
                continue
            made = self._select(selector, record)
            is_next = record.row == len(self._selections) and record.row < len(self._records)
            added_records = max(0, len(made) - 1)  # one was paid for when it was parsed
            if is_next and self._parsed.take(added_records * _RECORD_OVERHEAD_BYTES):
                self._selections.append(_Selection(made, selector.extra_rows))
            yield from made

    def _select(self, selector: Selector, record: SurveyedRecord) -> list[SurveyedRecord]:
        made = []
        for row, raw in selector.select(record.raw, record.row):
            where_error = self._renderer.where_error
            if raw is record.raw and row == record.row and where_error is None:
                made.append(record)  # so it is rendered only once
            else:
                made.append(SurveyedRecord(raw, record.source, row, self._renderer, where_error))
        return made


@dataclass
class _RangeCache:
    """Stands for one file's storage, and keeps the first ranges that are fetched."""

    storage: Storage
    ranges: list[tuple[int, bytes]]
    budget: Budget

    def read(self, url: str, start: int, end: int) -> bytes | None:
        cached = b""
        for range_start, data in sorted(self.ranges):
            reached = start + len(cached)
            if range_start <= reached:
                cached += data[reached - range_start : end - range_start]
        start += len(cached)
        if start >= end:
            return cached
        rest = self.storage.read(url, start, end)
        if rest is None:
            return None
        if rest and len(self.ranges) < _MAX_RANGES and self.budget.take(len(rest)):
            self.ranges.append((start, rest))
        return cached + rest
