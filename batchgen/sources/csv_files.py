"""Reads CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from batchgen.errors import UnreadableFileError
from batchgen.sources.base import OpenFile, RawRecord, unparsed
from batchgen.sources.names import normal
from batchgen.sources.streams import MAX_RECORD_BYTES, Lines
from batchgen.sources.text_files import TextFormat
from batchgen.spec.job import CsvSpec
from batchgen.state.documents import Cursor

csv.field_size_limit(MAX_RECORD_BYTES)

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 60
_TITLE_ROWS = 20


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    header_end: int  # the header's last line
    known_names: int = 0
    agreement: float = 0  # the share of later rows that are as wide as the header
    spaced: bool = False  # typed with a space after every delimiter


class Csv(TextFormat):
    extensions = ("csv",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file.lines, file.spec.csv, False, file.wanted, start)


class Tsv(TextFormat):
    extensions = ("tsv", "tab")

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file.lines, file.spec.csv, True, file.wanted, start)


def _read(
    lines: Lines, spec: CsvSpec, is_tsv: bool, wanted: set[str], start: Cursor
) -> Iterator[RawRecord]:
    """`wanted` holds the normal forms of the names that the job uses: they point to the header."""
    lines.check_encoding()
    layout = _find_layout(lines.head, spec, is_tsv, wanted)
    if layout is None:
        return
    names = _unique(layout.header, wanted)
    for _ in itertools.islice(lines, layout.header_end):
        pass
    lines.skip_to(start.offset, start.line)
    for line, text, cells, problem in _rows(lines, layout):
        if problem:
            yield unparsed(text, problem, line)
            continue
        if not any(map(str.strip, cells)) or (len(cells) > 1 and cells == layout.header):
            continue
        if len(names) == 1 and len(layout.header) == 1 and len(cells) > 1:
            cells = [text.rstrip("\r\n")]  # one column, written without quotes
        if any(map(str.strip, cells[len(names) :])):
            problem = f"has {len(cells)} cells but the header has {len(names)}; check its quotes"
            yield unparsed(text, problem, line)
        else:
            yield RawRecord(dict(zip(names, cells, strict=False)), None, line, len(text))


def looks_like_table(head: bytes, wanted: set[str]) -> bool:
    layout = _find_layout(head, CsvSpec(), False, wanted)
    return bool(layout and layout.known_names)


def is_spreadsheet_text(head: bytes, wanted: set[str]) -> bool:
    """Spreadsheets save their tab-separated formats as `.txt`."""
    layout = _layout(head.decode(errors="replace"), "\t", None, 0, wanted)
    return bool(layout and layout.known_names and len(layout.header) > 1)


def _rows(lines: Lines, layout: _Layout) -> Iterator[tuple[int, str, list[str], str | None]]:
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
            raise UnreadableFileError(f"a quote opened on line {first} is never closed")

    reader = csv.reader(
        feed(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True
    )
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
                raise UnreadableFileError(
                    f"the quotes in lines {first} to {lines.line} do not pair up"
                ) from None
            if layout.delimiter == "\t":  # many TSV files quote nothing
                cells = held[0].rstrip("\r\n").split("\t")
            else:
                cells = []
                problems.append(f"is not valid CSV: {error}")
        yield first, "".join(held), cells, problems[0] if problems else None


def _find_layout(head: bytes, spec: CsvSpec, is_tsv: bool, wanted: set[str]) -> _Layout | None:
    text = head.decode(errors="replace")
    if "\ufffd" in text[:-3] and head.decode(errors="ignore").isascii():
        text = head.decode("cp1252", errors="replace")
    declared = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's own way to say it
    delimiters = spec.delimiter or (declared and declared[1]) or _DELIMITERS
    if is_tsv and delimiters == _DELIMITERS and "\t" in text:
        delimiters = "\t"
    layouts = [
        layout
        for delimiter in delimiters
        if (layout := _layout(text, delimiter, spec.header_row, int(bool(declared)), wanted))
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
    header_row: int | None,
    skip: int,
    wanted: set[str],
    spaced: bool = False,
) -> _Layout | None:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced)
    first_line = max(header_row or 0, skip + 1)
    filled = (
        (reader.line_num, cells)
        for cells in reader
        if reader.line_num >= first_line and any(map(str.strip, cells))
    )
    rows = list(itertools.islice(filled, _SAMPLE_ROWS))
    if not rows:
        return None
    if header_row == 0:
        at, end, header = -1, skip, [""] * len(rows[0][1])
    else:
        at = 0 if header_row else _header_index([cells for _, cells in rows], wanted)
        end, header = rows[at]
    if not spaced and _is_spaced(header, [cells for _, cells in rows[at + 1 :]]):
        return _layout(text, delimiter, header_row, skip, wanted, spaced=True)
    below = [len(cells) == len(header) for _, cells in rows[at + 1 :]]
    agreement = sum(below) / len(below) if below else 1
    return _Layout(delimiter, header, end, _known(header, wanted), agreement, spaced)


def _is_spaced(header: list[str], rows: list[list[str]]) -> bool:
    """The header and most rows must agree: otherwise a leading space is part of its value."""
    spaced_rows = sum(any(cell.startswith(" ") for cell in cells[1:]) for cells in rows)
    in_header = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return in_header and spaced_rows > len(rows) / 2


def _header_index(rows: list[list[str]], wanted: set[str]) -> int:
    """Finds the first row that names fields the job uses, or else the first that is no title."""
    known = [_known(cells, wanted) for cells in rows[:_TITLE_ROWS]]
    usual = Counter(map(_width, rows)).most_common(1)[0][0]
    for index, count in enumerate(known):
        if count and (count == max(known) or _width(rows[index]) >= usual):
            return index
    wide = (n for n, cells in enumerate(rows[:_TITLE_ROWS]) if _width(cells) >= usual)
    index = next(wide, 0)
    is_names = all(len(cell) < 60 and not cell.startswith(" ") for cell in rows[index])
    return index if is_names else 0


def _known(cells: list[str], wanted: set[str]) -> int:
    return len({normal(cell) for cell in cells if len(cell) < 200} & wanted)


def _width(cells: list[str]) -> int:
    return max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)


def _unique(header: list[str], wanted: set[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(header[: _width(header) or None], 1):
        name = cell.strip() or f"column_{number}"
        if name in names and normal(name) in wanted:
            raise UnreadableFileError(f"it has two columns named `{name}`. Rename one")
        names.append(f"{name}_{number}" if name in names else name)
    return names
