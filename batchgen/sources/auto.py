"""Picks a source for each file, by its name and then by its content."""

import re
from collections.abc import Iterator

from batchgen.sources import csv_files
from batchgen.sources.arrow_files import is_arrow
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.parquet_files import is_parquet
from batchgen.sources.registry import named_format, source_named
from batchgen.state.documents import Cursor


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
    if (named := named_format(file.file.url)) and named != "txt":
        return named
    head = file.lines.head
    if not named and re.match(rb'\s*(\{\s*"|\[\s*[{"])', head):
        return "json"
    if not named and csv_files.looks_like_table(head, file.wanted):
        return "csv"
    return "tsv" if csv_files.is_spreadsheet_text(head, file.wanted) else "txt"
