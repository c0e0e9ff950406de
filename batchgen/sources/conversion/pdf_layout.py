"""Sets a page's text out by its position, so that a value stays under its heading."""

import itertools
import statistics
from typing import NamedTuple

_MAX_CELL_CHARACTERS = 30  # a longer text is likely a line in a column of prose
_MAX_INDENT = 300


class Span(NamedTuple):
    """Holds text that stands together on one line. Lengths are in points."""

    text: str
    left: float
    right: float
    baseline: float  # from the bottom
    size: float


def lines_of(spans: list[Span]) -> list[list[Span]]:
    return stored_lines(sorted(spans, key=lambda span: -span.baseline))


def stored_lines(spans: list[Span]) -> list[list[Span]]:
    """Makes a line of the spans that follow each other at one height."""
    lines: list[list[Span]] = []
    for span in spans:
        if lines and abs(lines[-1][0].baseline - span.baseline) < 0.6 * span.size:
            lines[-1].append(span)
        else:
            lines.append([span])
    return [sorted(line, key=lambda span: span.left) for line in lines]


def has_prose_columns(lines: list[list[Span]]) -> bool:
    """Most of such a page's text is in long spans, which a table's is not."""
    lengths = [len(span.text) for line in lines for span in line]
    return sum(length for length in lengths if length > _MAX_CELL_CHARACTERS) > 0.6 * sum(lengths)


def are_table_rows(above: list[Span], below: list[Span]) -> bool:
    def short_cells(line: list[Span]) -> int:
        return sum(len(span.text) <= _MAX_CELL_CHARACTERS for span in line)

    if len(above) < 3 or len(below) < 2:
        return False
    return short_cells(above) >= len(above) - 1 and short_cells(below) >= len(below) - 1


def with_tables_laid_out(lines: list[list[Span]]) -> str:
    texts = []
    for is_table, block in itertools.groupby(lines, lambda line: len(line) > 1):
        if is_table:
            texts.append(laid_out(list(block)))
        else:
            texts += [line[0].text for line in block]
    return "\n".join(texts)


def laid_out(lines: list[list[Span]]) -> str:
    spans = [span for line in lines for span in line]
    if not spans:
        return ""
    columns = _columns(lines)
    texts = []
    for line in lines:
        text = ""
        for span in line:
            text = f"{text}  " if text else ""
            text = text.ljust(columns[span]) + span.text
        texts.append(text)
    return "\n".join(texts)


def _columns(lines: list[list[Span]]) -> dict[Span, int]:
    """Gives each span its first column. Where a long text pushes one, those under it move too."""
    placed = [(span, number) for number, line in enumerate(lines) for span in line]
    placed.sort(key=lambda pair: pair[0].left)
    margin = placed[0][0].left
    width = statistics.median((span.right - span.left) / len(span.text) for span, _ in placed)
    width = max(width, 1)
    columns = {}
    first_free = [0] * len(lines)
    pushed = 0
    for start, group in itertools.groupby(placed, lambda p: round((p[0].left - margin) / width)):
        aligned = list(group)
        column = max(start + pushed, *(first_free[number] for _, number in aligned))
        pushed = column - start
        for span, number in aligned:
            columns[span] = min(column, _MAX_INDENT)
            first_free[number] = column + len(span.text) + 2
    return columns
