"""Writes CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa

from batchgen import jsontext
from batchgen.exports.formats.base import Format

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


class Csv(Format):
    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        names = self.columns.spreadsheet_names
        # The byte-order mark tells Excel that this is UTF-8.
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, names))
        for rows in tables:
            for row in self.columns.rows(rows):
                writer.writerow([_cell(row[name]) for name in names])
        text.detach()  # or else the wrapper would close the file


def _cell(value: Any) -> str:
    text = "" if value is None else jsontext.as_text(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return f"'{text}"  # so that a spreadsheet does not run it
    return text
