"""Reads JSON Lines and JSON arrays.

ijson and json-stream would refuse a whole file for Python's `NaN` or half an emoji.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from batchgen import jsontext
from batchgen.errors import UnreadableFileError
from batchgen.sources.base import OpenFile, RawRecord, pieces_between, unparsed
from batchgen.sources.lines import Lines
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.sources.text_files import BLANK, TextFormat
from batchgen.state.documents import Cursor, Piece

_SPACE = re.compile(r"\s*")
_OPENING_LINE = re.compile(rb'^[ \t]*(\{|\[[ \t\r]*($|[]{"[])).*', re.M)


class Json(TextFormat):
    extensions: ClassVar[tuple[str, ...]] = ("json",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not _is_line_by_line(file.lines.head):
            values = _read_values(file.lines)
            is_array = file.lines.head.lstrip().startswith(b"[")
            records = values if is_array else _unless_a_table(values, file)
            return itertools.islice(records, start.row, None)
        file.lines.skip_to(start.offset, start.line)
        if file.piece:
            file.lines.end = file.piece.end
        records = _read_lines(file.lines)
        return records if start.row or file.piece else _unless_a_table(records, file)

    def split(self, file: OpenFile, count: int) -> list[Piece]:
        if not (file.lines.is_as_stored and _is_line_by_line(file.lines.head)):
            return []
        return pieces_between([file.file.size * n // count for n in range(count + 1)], "bytes")

    def count(self, file: OpenFile) -> Cursor:
        assert file.piece
        lines = file.lines
        if file.piece.start > lines.offset:  # the line that runs into the piece is not its own
            lines.skip_to(file.piece.start - 1, 0)
            next(lines.undecoded(), None)
        lines.line, lines.end = 0, file.piece.end
        records = sum(map(_is_record, lines.undecoded()))
        return Cursor(0, records, lines.line, lines.offset)


class JsonLines(Json):
    """Differs only in its name, because people mix the two names up."""

    extensions = ("jsonl", "ndjson")


def _is_record(line: bytes) -> bool:
    """A line that does not decode is left for its reader to report."""
    return len(line) > MAX_RECORD_BYTES or bool(line.decode(errors="replace").strip(BLANK))


def _read_lines(lines: Lines) -> Iterator[RawRecord]:
    for text, problem in lines:
        if problem:
            yield unparsed(text, problem, lines.line)
        elif stripped := text.strip(BLANK):
            try:
                yield _record(jsontext.parse(stripped), stripped, lines.line)
            except ValueError as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                yield unparsed(text, f"is not valid JSON: {cause}", lines.line)


def _unless_a_table(records: Iterator[RawRecord], file: OpenFile) -> Iterator[RawRecord]:
    """By default, pandas writes a whole table as one object. Other tools write one of lists."""
    if (first := next(records, None)) is None:
        return
    if file.spec.each or not _is_table(first.fields):
        yield first
    elif second := next(records, None):
        yield from (first, second)
    else:
        raise UnreadableFileError(
            "it holds a whole table as one object, as pandas and others can write it. "
            'Save it with orient="records" and lines=True, or put [ ] around it if it is one record'
        )
    yield from records


def _is_table(fields: dict[str, Any]) -> bool:
    """Its columns have one length or the same labels, its rows the same columns, or it is split."""
    values = list(fields.values())
    if isinstance(fields.get("data"), list) and fields.keys() & {"columns", "schema"}:
        return True
    if values and all(isinstance(value, list) for value in values):
        is_chat = "messages" in fields  # whose tools may well be as many as its turns
        return len(set(map(len, values))) == 1 and len(values[0]) > 1 and not is_chat
    if not values or not all(isinstance(value, dict) and value for value in values):
        return False
    labels = values[0].keys()
    is_numbered = all(map(str.isdigit, labels)) or all(map(str.isdigit, fields))
    return all(value.keys() == labels for value in values) and is_numbered


def _is_json(line: bytes) -> bool:
    try:
        jsontext.parse(line.decode(errors="replace"))
    except ValueError:
        return False
    return True


def _is_line_by_line(head: bytes) -> bool:
    """Tells JSON Lines from an array or from indented objects, whatever the file is called."""
    if not (opening := _OPENING_LINE.search(head)):
        return True
    first, rest = opening[0].strip(), head[opening.end() :].strip()
    if first.startswith(b"["):
        return first.endswith(b"]") and bool(rest) and _is_json(first)
    if first.endswith(b"}") or not rest:
        return True
    # An object that goes on below, as against a first line that is merely broken.
    return not (rest.startswith(b'"') or first.endswith(b"["))


def _read_values(lines: Lines) -> Iterator[RawRecord]:
    """Yields the items of one array, or objects that follow one another over several lines."""
    text = _Buffer(lines)
    in_array = text.take("[")
    closed = in_array and text.take("]")
    while not closed and text.peek():
        line = text.line
        value, source = text.value()
        try:
            yield _record(jsontext.clean(value), source, line)
        except ValueError as error:
            yield unparsed(source[:1000], f"is {error}", line)
        separated = text.take(",")
        closed = in_array and text.take("]")
        if in_array and not (separated or closed) and text.peek():
            raise UnreadableFileError(f"line {text.line} lacks a comma between two records")
    if in_array and not closed:
        raise UnreadableFileError("it ends before its closing `]`")
    if text.peek():
        raise UnreadableFileError(f"line {text.line} follows its closing `]`")


def _record(value: Any, text: str, line: int) -> RawRecord:
    if isinstance(value, dict):
        return RawRecord(value, None, line, len(text))
    if isinstance(value, str):
        return RawRecord({"text": value}, None, line, len(text))
    return unparsed(text, "is not a JSON object", line)


class _Buffer:
    def __init__(self, lines: Lines) -> None:
        self._texts = lines.texts()
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = jsontext.lenient.raw_decode(self._text, self._at)
            except RecursionError:
                raise UnreadableFileError(f"line {self.line} is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                problem = f"line {line} is not valid JSON ({error.msg})"
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    limit = f"a record is over {MAX_RECORD_BYTES >> 20} MiB"
                    raise UnreadableFileError(f"{problem}, or {limit}") from None
                if not self._fill():
                    raise UnreadableFileError(problem) from None
            else:
                # A number at the buffer's edge may go on.
                if end < len(self._text) or not self._fill():
                    source = self._text[self._at : end]
                    self._advance(end)
                    return value, source

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Doubles what is held, so that a long record is not parsed over and over."""
        held = [self._text[self._at :]]
        while sum(map(len, held[1:])) <= len(held[0]):
            if (more := next(self._texts, None)) is None:
                break
            held.append(more)
        if len(held) > 1:
            self._text, self._at = "".join(held), 0
        return len(held) > 1
