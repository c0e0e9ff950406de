"""Reads CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator

from batchgen.errors import UnreadableFileError
from batchgen.sources import headers
from batchgen.sources.base import OpenFile, RawRecord, unparsed
from batchgen.sources.csv_layout import CsvLayout, find_layout, reader_options
from batchgen.sources.label_rows import label_row_problem
from batchgen.sources.lines import Lines
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.sources.text_files import TextFormat
from batchgen.spec.job import CsvSpec
from batchgen.state.documents import Cursor

_FENCE = "```"
_QUOTE_ADVICE = ". If the file quotes nothing, set input.csv.quote: none"


class Csv(TextFormat):
    extensions = ("csv",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file, start, is_tsv=False)


class Tsv(TextFormat):
    extensions = ("tsv", "tab")

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return _read(file, start, is_tsv=True)


def _read(file: OpenFile, start: Cursor, *, is_tsv: bool) -> Iterator[RawRecord]:
    lines = file.lines
    spec = file.spec.csv
    layout = find_layout(lines.head, spec, file.wanted, is_tsv=is_tsv)
    if layout is None:
        return
    if spec.header_row is None and not start.row:
        headers.check_header(
            file,
            layout.header,
            layout.below,
            line=layout.header_end,
            line_word="line",
            title_rows=layout.title_rows,
            delimiter=layout.delimiter,
        )
    names = headers.field_names(layout.header, file.wanted)
    for _ in itertools.islice(lines, layout.header_end):  # skips the title and the header
        pass
    lines.skip_to(start.offset, start.line)

    is_fenced = lines.head.startswith(_FENCE.encode())  # as copied from a chat or a README
    has_one_column = len(layout.header) == 1
    first_line = layout.header_end + 1
    for line, text, cells, problem in _rows(lines, layout, spec):
        if is_fenced and text.strip() == _FENCE:
            continue
        if problem:
            yield unparsed(text, problem, line)
            continue
        if not any(map(str.strip, cells)):  # a blank row
            continue
        if len(cells) > 1 and cells == layout.header:  # the header again
            continue
        if has_one_column and len(cells) > 1:  # a value with delimiters in it, and no quotes
            cells = [text.rstrip("\r\n")]
        extra_cells = cells[len(names) :]
        if any(map(str.strip, extra_cells)):
            problem = f"has {len(cells)} cells but the header has {len(names)}; check its quotes"
            yield unparsed(text, problem + _escape_advice(text, spec), line)
            continue
        fields = dict(zip(names, cells, strict=False))
        problem = label_row_problem(file, fields, is_first=line == first_line)
        yield RawRecord(fields, problem, line, len(text), has_cells=True)


def _rows(
    lines: Lines, layout: CsvLayout, spec: CsvSpec
) -> Iterator[tuple[int, str, list[str], str | None]]:
    """Yields each row's first line number, its text, its cells, and its problem if it has one."""
    row_lines: list[str] = []  # a quoted cell may run over several lines
    problems: list[str] = []

    def feed() -> Iterator[str]:
        """Gives the parser its lines, and keeps those of the current row."""
        size = 0  # of the row's lines after its first
        for text, problem in lines:
            if row_lines:
                size += len(text)
            else:
                size = 0
            if size > MAX_RECORD_BYTES:
                break
            row_lines.append(text)
            if problem:
                problems.append(problem)
            yield text
        if row_lines:
            raise quote_error(f"a quote opened on line {first_line} is never closed")

    def quote_error(problem: str) -> UnreadableFileError:
        advice = _escape_advice("".join(row_lines), spec) or _QUOTE_ADVICE
        return UnreadableFileError(problem + advice)

    options = reader_options(spec, layout.delimiter, layout.is_spaced)
    reader = csv.reader(feed(), strict=True, **options)
    while True:
        first_line = lines.line + 1
        row_lines.clear()
        problems.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row_lines) > 1:  # there is no telling where the next record starts
                raise quote_error(
                    f"the quotes in lines {first_line} to {lines.line} do not pair up"
                ) from None
            if layout.delimiter == "\t":  # many TSV files quote nothing
                cells = row_lines[0].rstrip("\r\n").split("\t")
            else:
                cells = []
                problems.append(f"is not valid CSV: {error}{_escape_advice(row_lines[0], spec)}")
        if len(row_lines) > 1 and _may_be_several_rows(row_lines, layout, spec):
            raise UnreadableFileError(
                f"lines {first_line} to {lines.line} may be one quoted cell, or as many rows"
                f"{_QUOTE_ADVICE}; if it does quote, set input.csv.escape: '{spec.quote}'"
            )
        problem = problems[0] if problems else None
        yield first_line, "".join(row_lines), cells, problem


def _may_be_several_rows(row_lines: list[str], layout: CsvLayout, spec: CsvSpec) -> bool:
    """In a TSV file that quotes nothing, a stray quote makes one cell of several rows."""
    width = len(layout.header)
    if layout.delimiter != "\t" or width < 2:
        return False
    doubled_quote = spec.quote * 2
    if spec.escape or doubled_quote in "".join(row_lines):  # the file does quote its cells
        return False
    rows = [line.rstrip("\r\n").split("\t") for line in row_lines if line.strip()]
    are_whole = all(len(cells) == width and cells[0] for cells in rows)
    starts_with_number = [cells[0].lstrip(spec.quote).isdigit() for cells in rows]
    start_alike = all(starts_with_number) or not any(starts_with_number)
    return len(rows) > 1 and are_whole and start_alike


def _escape_advice(text: str, spec: CsvSpec) -> str:
    """Returns a sentence to add to a message, if the text has a backslash before a quote."""
    if not spec.escape and f"\\{spec.quote}" in text:
        return ". If a backslash marks the quotes inside a cell, set input.csv.escape: '\\'"
    return ""
