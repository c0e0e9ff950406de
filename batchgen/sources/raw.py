"""What every format's reader yields."""

from typing import NamedTuple

from batchgen.jsontext import JsonObject


class RawRecord(NamedTuple):
    fields: JsonObject  # for a record that could not be parsed, its text under "raw"
    problem: str | None
    line: int  # where it starts, from 1; its row from 1 in a format with no lines
    size: int


def unparsed(text: str, problem: str, line: int) -> RawRecord:
    return RawRecord({"raw": text.rstrip("\r\n")}, f"Line {line} {problem}.", line, len(text))
