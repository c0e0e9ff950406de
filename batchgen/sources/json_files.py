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
# A line that opens an object, or an array that could hold records.
_OPENING_LINE = re.compile(rb'^[ \t]*(\{|\[[ \t\r]*($|[]{"[])).*', re.M)
_KEPT_CHARACTERS_OF_BAD_VALUE = 1000


class Json(TextFormat):
    extensions: ClassVar[tuple[str, ...]] = ("json",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        lines = file.lines
        if not _is_line_by_line(lines.head):
            records = _read_values(lines)
            is_array = lines.head.lstrip().startswith(b"[")
            if not is_array:
                records = _refusing_a_table(records, file)
            return itertools.islice(records, start.row, None)

        lines.skip_to(start.offset, start.line)
        if file.piece:
            lines.end = file.piece.end
        records = _read_lines(lines)
        if start.row or file.piece:
            return records
        return _refusing_a_table(records, file)

    def split(self, file: OpenFile, count: int) -> list[Piece]:
        if not (file.lines.is_seekable_utf8 and _is_line_by_line(file.lines.head)):
            return []
        bounds = [file.file.size * index // count for index in range(count + 1)]
        return pieces_between(bounds, "bytes")

    def count(self, file: OpenFile) -> Cursor:
        assert file.piece
        lines = file.lines
        if file.piece.start > lines.offset:
            # The line that runs into this piece belongs to the piece before.
            lines.skip_to(file.piece.start - 1, line=0)
            next(lines.undecoded(), None)
        lines.line = 0
        lines.end = file.piece.end
        records = sum(map(_is_record, lines.undecoded()))
        return Cursor(row=records, line=lines.line, offset=lines.offset)


class JsonLines(Json):
    """Differs only in its name, because people mix the two names up."""

    extensions = ("jsonl", "ndjson")


def _is_record(line: bytes) -> bool:
    """Any line that is not blank counts. Its reader reports one that does not decode."""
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


def _refusing_a_table(records: Iterator[RawRecord], file: OpenFile) -> Iterator[RawRecord]:
    """Yields the records, unless the only one is a whole table, as pandas writes by default."""
    first = next(records, None)
    if first is None:
        return
    if file.spec.each or not _is_table(first.fields):
        yield first
    elif second := next(records, None):
        yield first
        yield second
    else:
        raise UnreadableFileError(
            "it holds a whole table as one object, as pandas and others can write it. "
            'Save it with orient="records" and lines=True, or put [ ] around it if it is one record'
        )
    yield from records


def _is_table(fields: dict[str, Any]) -> bool:
    if not fields:
        return False
    # {"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}
    if isinstance(fields.get("data"), list) and ("columns" in fields or "schema" in fields):
        return True
    values = list(fields.values())
    # {"a": [1, 3], "b": [2, 4]}
    if all(isinstance(value, list) for value in values):
        is_chat = "messages" in fields  # whose tools may well be as many as its turns
        length = len(values[0])
        return length > 1 and all(len(value) == length for value in values) and not is_chat
    # {"a": {"0": 1, "1": 3}, "b": {"0": 2, "1": 4}}, or the same with the row numbers outside
    if all(isinstance(value, dict) and value for value in values):
        inner_keys = values[0].keys()
        is_numbered = all(map(str.isdigit, inner_keys)) or all(map(str.isdigit, fields))
        return is_numbered and all(value.keys() == inner_keys for value in values)
    return False


def _is_json(line: bytes) -> bool:
    try:
        jsontext.parse(line.decode(errors="replace"))
    except ValueError:
        return False
    return True


def _is_line_by_line(head: bytes) -> bool:
    """Tells JSON Lines from an array or from indented objects, whatever the file is called."""
    opening = _OPENING_LINE.search(head)
    if not opening:
        return True
    first_line = opening[0].strip()
    rest = head[opening.end() :].strip()
    if first_line.startswith(b"["):
        # A whole array on one line is the whole file, unless more lines follow.
        return first_line.endswith(b"]") and bool(rest) and _is_json(first_line)
    if first_line.endswith(b"}") or not rest:
        return True
    # Either the object goes on below, or this is JSON Lines with a broken first line.
    goes_on_below = rest.startswith(b'"') or first_line.endswith(b"[")
    return not goes_on_below


def _read_values(lines: Lines) -> Iterator[RawRecord]:
    """Yields the items of one array, or objects that follow one another over several lines."""
    scanner = _Scanner(lines)
    in_array = scanner.take("[")
    is_closed = in_array and scanner.take("]")
    while not is_closed and scanner.peek():
        line = scanner.line
        value, text = scanner.take_value()
        try:
            yield _record(jsontext.clean(value), text, line)
        except ValueError as error:
            yield unparsed(text[:_KEPT_CHARACTERS_OF_BAD_VALUE], f"is {error}", line)
        has_comma = scanner.take(",")
        is_closed = in_array and scanner.take("]")
        if in_array and not (has_comma or is_closed) and scanner.peek():
            raise UnreadableFileError(f"line {scanner.line} lacks a comma between two records")
    if in_array and not is_closed:
        raise UnreadableFileError("it ends before its closing `]`")
    if scanner.peek():
        raise UnreadableFileError(f"line {scanner.line} follows its closing `]`")


def _record(value: Any, text: str, line: int) -> RawRecord:
    if isinstance(value, dict):
        return RawRecord(value, None, line, len(text))
    if isinstance(value, str):
        return RawRecord({"text": value}, None, line, len(text))
    return unparsed(text, "is not a JSON object", line)


class _Scanner:
    """Moves through JSON text, and holds little more of it than the current value."""

    def __init__(self, lines: Lines) -> None:
        self._blocks = lines.text_blocks()
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space  # it matches even where there is none
            self._advance(space.end())
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        """Moves past the next character if it is this one, and tells whether it was."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def take_value(self) -> tuple[Any, str]:
        """Moves past the next value, and returns it with its text."""
        while True:
            try:
                value, end = jsontext.lenient.raw_decode(self._text, self._position)
            except RecursionError:
                raise UnreadableFileError(f"line {self.line} is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._position, error.pos)
                problem = f"line {line} is not valid JSON ({error.msg})"
                if len(self._text) - self._position > MAX_RECORD_BYTES:
                    limit = f"a record is over {MAX_RECORD_BYTES >> 20} MiB"
                    raise UnreadableFileError(f"{problem}, or {limit}") from None
                if not self._read_more():
                    raise UnreadableFileError(problem) from None
            else:
                # A number at the end of what is held may go on in the next block.
                if end < len(self._text) or not self._read_more():
                    text = self._text[self._position : end]
                    self._advance(end)
                    return value, text

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is not parsed over and over.

        Returns False at the end of the file.
        """
        unread = self._text[self._position :]
        new_blocks = []
        new_length = 0
        for block in self._blocks:
            new_blocks.append(block)
            new_length += len(block)
            if new_length > len(unread):
                break
        if not new_blocks:
            return False
        self._text = "".join([unread, *new_blocks])
        self._position = 0
        return True
