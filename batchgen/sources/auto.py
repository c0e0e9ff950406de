"""Picks a source for each file, by its name and its content."""

import re
from collections.abc import Iterator

from batchgen.sources import csv_layout
from batchgen.sources.arrow_files import is_arrow
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.parquet_files import is_parquet
from batchgen.sources.registry import named_format, source_named
from batchgen.state.documents import Cursor

_JSON_START = re.compile(rb'\s*(\{\s*"|\[\s*[{"])')  # an object, or an array of objects or strings


class Auto(Source):
    def for_file(self, file: OpenFile) -> Source:
        return source_named(_format_of(file))

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return self.for_file(file).read(file, start)


def _format_of(file: OpenFile) -> str:
    if is_parquet(file.head):
        return "parquet"
    if is_arrow(file.head):
        return "arrow"
    by_extension = named_format(file.file.url)
    if by_extension and by_extension != "txt":
        return by_extension
    head = file.lines.head
    if not by_extension:
        if _JSON_START.match(head):
            return "json"
        if csv_layout.looks_like_table(head, file.wanted):
            return "csv"
    if csv_layout.is_spreadsheet_text(head, file.wanted):
        return "tsv"
    return "txt"
