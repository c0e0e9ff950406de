"""Works out a CSV file's delimiter and header from its first bytes."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from typing import Any

from batchgen.errors import UnreadableFileError
from batchgen.sources import headers
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.spec.job import CsvSpec

csv.field_size_limit(MAX_RECORD_BYTES)

_DELIMITERS = ",\t;|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\r?\n')  # Excel's own first line


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    is_spaced: bool  # typed with a space after every delimiter
    title_rows: int  # above the header
    header: list[str]
    header_end: int  # the header's last line
    below: list[list[str]]  # the first rows under the header
    job_fields: int  # how many of the fields that the job uses are in the header

    @property
    def agreement(self) -> float:
        """The share of the rows below that are as wide as the header."""
        if not self.below:
            return 1
        return sum(len(cells) == len(self.header) for cells in self.below) / len(self.below)


def find_layout(head: bytes, spec: CsvSpec, wanted: set[str], *, is_tsv: bool) -> CsvLayout | None:
    """Tries each possible delimiter, and returns the best layout. None means there are no rows."""
    text = head.decode()
    declared = _DECLARED_DELIMITER.match(text)
    if spec.delimiter:
        delimiters = spec.delimiter
    elif declared:
        delimiters = declared[1]
    elif is_tsv and "\t" in text:
        delimiters = "\t"
    else:
        delimiters = _DELIMITERS

    skipped_lines = 1 if declared else 0
    layouts = []
    for delimiter in delimiters:
        if layout := _layout_with(delimiter, text, spec, wanted, skipped_lines):
            layouts.append(layout)
    if not layouts:
        if spec.header_row and text.strip():
            raise UnreadableFileError(
                f"line {spec.header_row} is no header; see input.csv.header_row"
            )
        return None

    best, *others = sorted(layouts, key=_score, reverse=True)
    if others and _score(others[0]) == _score(best) and len(best.header) > 1:
        raise UnreadableFileError(
            f"its cells could be separated by {best.delimiter!r} or by {others[0].delimiter!r}. "
            "Set input.csv.delimiter"
        )
    return best


def looks_like_table(head: bytes, wanted: set[str]) -> bool:
    """Tells whether the text has a header with a field that the job uses."""
    layout = find_layout(head, CsvSpec(), wanted, is_tsv=False)
    return layout is not None and layout.job_fields > 0


def is_spreadsheet_text(head: bytes, wanted: set[str]) -> bool:
    """Tells whether the text is a table with tabs, which spreadsheets save as `.txt`."""
    layout = _layout_with("\t", head.decode(), CsvSpec(), wanted)
    return layout is not None and layout.job_fields > 0 and len(layout.header) > 1


def reader_options(spec: CsvSpec, delimiter: str, is_spaced: bool) -> dict[str, Any]:
    """Returns the keyword arguments for `csv.reader`."""
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
    if spec.quote == "none":
        options["quoting"] = csv.QUOTE_NONE
    else:
        options["quotechar"] = spec.quote
    # A quote that escapes a quote is a doubled quote, which the reader takes by default.
    options["escapechar"] = None if spec.escape == spec.quote else spec.escape
    return options


def _score(layout: CsvLayout) -> tuple[int, bool, float]:
    has_columns = len(layout.header) > 1
    return layout.job_fields, has_columns, layout.agreement


def _layout_with(
    delimiter: str,
    text: str,
    spec: CsvSpec,
    wanted: set[str],
    skipped_lines: int = 0,
    is_spaced: bool = False,
) -> CsvLayout | None:
    options = reader_options(spec, delimiter, is_spaced)
    reader = csv.reader(io.StringIO(text, newline=""), **options)
    first_line = max(spec.header_row or 0, skipped_lines + 1)
    filled_rows = (
        (reader.line_num, cells)
        for cells in reader
        if reader.line_num >= first_line and any(map(str.strip, cells))
    )
    sample = list(itertools.islice(filled_rows, headers.SAMPLE_ROWS))
    if not sample:
        return None

    rows = [cells for _, cells in sample]
    if spec.header_row == 0:  # the file has no header
        title_rows = 0
        header = [""] * len(rows[0])
        header_end = skipped_lines
        below = rows
    else:
        title_rows = 0 if spec.header_row else headers.header_index(sample, wanted)
        header_end, header = sample[title_rows]
        below = rows[title_rows + 1 :]
    if not is_spaced and _has_space_after_delimiters(header, below):
        return _layout_with(delimiter, text, spec, wanted, skipped_lines, is_spaced=True)
    return CsvLayout(
        delimiter=delimiter,
        is_spaced=is_spaced,
        title_rows=title_rows,
        header=header,
        header_end=header_end,
        below=below,
        job_fields=headers.count_job_fields(header, wanted),
    )


def _has_space_after_delimiters(header: list[str], rows: list[list[str]]) -> bool:
    """The header and most rows must agree: otherwise a leading space is part of its value."""
    if len(header) < 2 or not all(cell.startswith(" ") for cell in header[1:]):
        return False
    spaced_rows = [cells for cells in rows if any(cell.startswith(" ") for cell in cells[1:])]
    return len(spaced_rows) > len(rows) / 2
