"""Sets a page's text out by its position, so that a value stays under its heading."""

import itertools
import statistics
from typing import NamedTuple

_MAX_CELL_CHARACTERS = 30  # a longer text is likely a line in a column of prose
_MAX_INDENT = 300
_MAX_BASELINE_GAP = 0.6  # between spans on one line, as a share of the font's size
_MIN_PROSE_SHARE = 0.6  # of a page's characters
_GAP = "  "  # at least this stands between two spans


class Span(NamedTuple):
    """Holds text that stands together on one line. Lengths are in points."""

    text: str
    left: float
    right: float
    baseline: float  # from the bottom
    size: float  # of the font


def lines_by_height(spans: list[Span]) -> list[list[Span]]:
    """Groups the spans into lines, from the top of the page down."""
    return lines_as_stored(sorted(spans, key=lambda span: -span.baseline))


def lines_as_stored(spans: list[Span]) -> list[list[Span]]:
    """Makes a line of the spans that follow each other at one height."""
    lines: list[list[Span]] = []
    for span in spans:
        if lines and abs(lines[-1][0].baseline - span.baseline) < _MAX_BASELINE_GAP * span.size:
            lines[-1].append(span)
        else:
            lines.append([span])
    return [sorted(line, key=lambda span: span.left) for line in lines]


def has_prose_columns(lines: list[list[Span]]) -> bool:
    """Most of such a page's text is in long spans, which a table's is not."""
    lengths = [len(span.text) for line in lines for span in line]
    long_lengths = [length for length in lengths if length > _MAX_CELL_CHARACTERS]
    return sum(long_lengths) > _MIN_PROSE_SHARE * sum(lengths)


def are_table_rows(above: list[Span], below: list[Span]) -> bool:
    """Tells whether both lines have several spans, of which at most one each is long."""

    def count_long(line: list[Span]) -> int:
        return sum(len(span.text) > _MAX_CELL_CHARACTERS for span in line)

    if len(above) < 3 or len(below) < 2:
        return False
    return count_long(above) <= 1 and count_long(below) <= 1


def with_tables_laid_out(lines: list[list[Span]]) -> str:
    """Lays out only the lines that have several spans. The others are not indented."""
    texts = []
    for is_table, block in itertools.groupby(lines, lambda line: len(line) > 1):
        if is_table:
            texts.append(laid_out(list(block)))
        else:
            texts += [line[0].text for line in block]
    return "\n".join(texts)


def laid_out(lines: list[list[Span]]) -> str:
    """Pads each line with spaces, so that its spans stand where they do on the page."""
    if not any(lines):
        return ""
    columns = _columns(lines)
    texts = []
    for line in lines:
        text = ""
        for span in line:
            if text:
                text += _GAP
            text = text.ljust(columns[span]) + span.text
        texts.append(text)
    return "\n".join(texts)


class _Placed(NamedTuple):
    span: Span
    line: int


def _columns(lines: list[list[Span]]) -> dict[Span, int]:
    """Gives each span the column of its first character.

    If a long text pushes a span to the right, the spans above and below it move too.
    """
    placed = []
    for number, line in enumerate(lines):
        placed += [_Placed(span, number) for span in line]
    placed.sort(key=lambda item: item.span.left)
    margin = placed[0].span.left
    widths = [(span.right - span.left) / len(span.text) for span, _ in placed]
    character_width = max(statistics.median(widths), 1)

    def column_on_page(item: _Placed) -> int:
        return round((item.span.left - margin) / character_width)

    columns = {}
    first_free = [0] * len(lines)  # the first column that is still free, on each line
    pushed_by = 0
    for start, group in itertools.groupby(placed, column_on_page):
        aligned = list(group)
        free_on_all = max(first_free[item.line] for item in aligned)
        column = max(start + pushed_by, free_on_all)
        pushed_by = column - start
        for span, number in aligned:
            columns[span] = min(column, _MAX_INDENT)
            first_free[number] = column + len(span.text) + len(_GAP)
    return columns
