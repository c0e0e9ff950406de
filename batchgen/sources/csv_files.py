"""Reads CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchgen.errors import UnreadableFileError
from batchgen.sources import headers
from batchgen.sources.base import OpenFile, RawRecord, unparsed
from batchgen.sources.label_rows import doubt_about
from batchgen.sources.lines import Lines
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.sources.text_files import TextFormat
from batchgen.spec.job import CsvSpec
from batchgen.state.documents import Cursor

csv.field_size_limit(MAX_RECORD_BYTES)

_DELIMITERS = ",\t;|"
_FENCE = "```"
_ABOUT_QUOTES = ". If the file quotes nothing, set input.csv.quote: none"


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    header_end: int  # the header's last line
    below: list[list[str]]  # the first rows under it
    known_names: int = 0
    agreement: float = 0  # the share of later rows that are as wide as the header
    spaced: bool = False  # typed with a space after every delimiter
    titles: int = 0  # rows above the header


class Csv(TextFormat):
    extensions = ("csv",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file, False, start)


class Tsv(TextFormat):
    extensions = ("tsv", "tab")

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file, True, start)


def _read(file: OpenFile, is_tsv: bool, start: Cursor) -> Iterator[RawRecord]:
    """The names that the job uses point to the header."""
    lines, spec, wanted = file.lines, file.spec.csv, file.wanted
    layout = _find_layout(lines.head, spec, is_tsv, wanted)
    if layout is None:
        return
    if spec.header_row is None and not start.row:
        headers.check_header(
            file, layout.header, layout.below, layout.header_end, layout.titles, layout.delimiter
        )
    names = headers.field_names(layout.header, wanted)
    for _ in itertools.islice(lines, layout.header_end):
        pass
    lines.skip_to(start.offset, start.line)
    is_fenced = lines.head.startswith(_FENCE.encode())  # as copied from a chat or a README
    for line, text, cells, problem in _rows(lines, layout, spec):
        if is_fenced and text.strip() == _FENCE:
            continue
        if problem:
            yield unparsed(text, problem, line)
            continue
        if not any(map(str.strip, cells)) or (len(cells) > 1 and cells == layout.header):
            continue
        if len(names) == 1 and len(layout.header) == 1 and len(cells) > 1:
            cells = [text.rstrip("\r\n")]  # one column, written without quotes
        if any(map(str.strip, cells[len(names) :])):
            problem = f"has {len(cells)} cells but the header has {len(names)}; check its quotes"
            problem += _about_escapes(text, spec)
            yield unparsed(text, problem, line)
        else:
            fields = dict(zip(names, cells, strict=False))
            doubt = doubt_about(file, fields, is_first=line == layout.header_end + 1)
            yield RawRecord(fields, doubt, line, len(text), has_cells=True)


def _dialect(spec: CsvSpec, delimiter: str, spaced: bool) -> dict[str, Any]:
    quotes = {"quoting": csv.QUOTE_NONE} if spec.quote == "none" else {"quotechar": spec.quote}
    escape = None if spec.escape == spec.quote else spec.escape
    return {"delimiter": delimiter, "skipinitialspace": spaced, "escapechar": escape, **quotes}


def _about_escapes(text: str, spec: CsvSpec) -> str:
    is_likely = not spec.escape and f"\\{spec.quote}" in text
    return ". If a backslash marks the quotes inside a cell, set input.csv.escape: '\\'" * is_likely


def _swallows_rows(held: list[str], layout: _Layout, spec: CsvSpec) -> bool:
    """In a TSV file that quotes nothing, a stray quote makes one cell of several rows."""
    if layout.delimiter != "\t" or len(layout.header) < 2 or spec.quote * 2 in "".join(held):
        return False
    rows = [line.rstrip("\r\n").split("\t") for line in held if line.strip()]
    starts = {cells[0].lstrip(spec.quote).isdigit() for cells in rows}
    are_whole = all(len(cells) == len(layout.header) and cells[0] for cells in rows)
    return len(rows) > 1 and are_whole and len(starts) == 1 and not spec.escape


def looks_like_table(head: bytes, wanted: set[str]) -> bool:
    layout = _find_layout(head, CsvSpec(), False, wanted)
    return bool(layout and layout.known_names)


def is_spreadsheet_text(head: bytes, wanted: set[str]) -> bool:
    """Spreadsheets save their tab-separated formats as `.txt`."""
    layout = _layout(head.decode(), "\t", CsvSpec(), 0, wanted)
    return bool(layout and layout.known_names and len(layout.header) > 1)


def _rows(
    lines: Lines, layout: _Layout, spec: CsvSpec
) -> Iterator[tuple[int, str, list[str], str | None]]:
    held: list[str] = []
    problems: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for text, problem in lines:
            size = size + len(text) if held else 0
            if size > MAX_RECORD_BYTES:
                break
            held.append(text)
            if problem:
                problems.append(problem)
            yield text
        if held:
            raise unclear(f"a quote opened on line {first} is never closed")

    def unclear(problem: str) -> UnreadableFileError:
        advice = _about_escapes("".join(held), spec)
        return UnreadableFileError(problem + (advice or _ABOUT_QUOTES))

    reader = csv.reader(feed(), strict=True, **_dialect(spec, layout.delimiter, layout.spaced))
    while True:
        first = lines.line + 1
        held.clear()
        problems.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(held) > 1:  # where the next record starts can no longer be told
                raise unclear(
                    f"the quotes in lines {first} to {lines.line} do not pair up"
                ) from None
            if layout.delimiter == "\t":  # many TSV files quote nothing
                cells = held[0].rstrip("\r\n").split("\t")
            else:
                cells = []
                problems.append(f"is not valid CSV: {error}{_about_escapes(held[0], spec)}")
        if len(held) > 1 and _swallows_rows(held, layout, spec):
            raise UnreadableFileError(
                f"lines {first} to {lines.line} may be one quoted cell, or as many rows"
                f"{_ABOUT_QUOTES}; if it does quote, set input.csv.escape: '{spec.quote}'"
            )
        yield first, "".join(held), cells, problems[0] if problems else None


def _find_layout(head: bytes, spec: CsvSpec, is_tsv: bool, wanted: set[str]) -> _Layout | None:
    text = head.decode()
    declared = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's own way to say it
    delimiters = spec.delimiter or (declared and declared[1]) or _DELIMITERS
    if is_tsv and delimiters == _DELIMITERS and "\t" in text:
        delimiters = "\t"
    layouts = [
        layout
        for delimiter in delimiters
        if (layout := _layout(text, delimiter, spec, int(bool(declared)), wanted))
    ]
    if not layouts:
        if spec.header_row and text.strip():
            raise UnreadableFileError(
                f"line {spec.header_row} is no header; see input.csv.header_row"
            )
        return None

    def score(layout: _Layout) -> tuple[int, bool, float]:
        return layout.known_names, len(layout.header) > 1, layout.agreement

    best, *others = sorted(layouts, key=score, reverse=True)
    if others and score(others[0]) == score(best) and len(best.header) > 1:
        raise UnreadableFileError(
            f"its cells could be separated by {best.delimiter!r} or by {others[0].delimiter!r}. "
            "Set input.csv.delimiter"
        )
    return best


def _layout(
    text: str,
    delimiter: str,
    spec: CsvSpec,
    skip: int,
    wanted: set[str],
    spaced: bool = False,
) -> _Layout | None:
    header_row = spec.header_row
    reader = csv.reader(io.StringIO(text, newline=""), **_dialect(spec, delimiter, spaced))
    first_line = max(header_row or 0, skip + 1)
    filled = (
        (reader.line_num, cells)
        for cells in reader
        if reader.line_num >= first_line and any(map(str.strip, cells))
    )
    rows = list(itertools.islice(filled, headers.SAMPLE_ROWS))
    if not rows:
        return None
    if header_row == 0:
        at, end, header = -1, skip, [""] * len(rows[0][1])
    else:
        at = 0 if header_row else headers.header_index(rows, wanted)
        end, header = rows[at]
    below = [cells for _, cells in rows[at + 1 :]]
    if not spaced and _is_spaced(header, below):
        return _layout(text, delimiter, spec, skip, wanted, spaced=True)
    agreement = sum(len(cells) == len(header) for cells in below) / len(below) if below else 1
    known_names = headers.known_names(header, wanted)
    return _Layout(delimiter, header, end, below, known_names, agreement, spaced, max(0, at))


def _is_spaced(header: list[str], rows: list[list[str]]) -> bool:
    """The header and most rows must agree: otherwise a leading space is part of its value."""
    spaced_rows = sum(any(cell.startswith(" ") for cell in cells[1:]) for cells in rows)
    in_header = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return in_header and spaced_rows > len(rows) / 2
