"""Writes each row as a line of JSON."""

from collections.abc import Iterable
from typing import IO

import pyarrow as pa

from batchgen import jsontext
from batchgen.exports.formats.base import Format
from batchgen.jsontext import JsonObject


class JsonLines(Format):
    def lines(self, rows: pa.Table) -> Iterable[JsonObject]:
        return self.columns.rows(rows)

    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None:
        for rows in tables:
            for line in self.lines(rows):
                file.write(as_line(line))


def as_line(value: JsonObject) -> bytes:
    text = jsontext.encode(value)
    # Readers that use str.splitlines would break a line at these.
    for char in "\x85\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return text + b"\n"
