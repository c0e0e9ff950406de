"""Finds the header among a table's first rows. The names that the job uses point to it.

csv.Sniffer, DuckDB and CleverCSV would misread a single column, a title or an apostrophe.
"""

import re
from collections import Counter

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.sources.base import OpenFile
from batchgen.sources.column_words import looks_like_name
from batchgen.sources.names import normal

SAMPLE_ROWS = 60
_TITLE_ROWS = 20
# A job looks for these fields without having asked for them.
_GUESSED_NAMES = frozenset({"body", "messages", "prompt", "id", "custom_id"})
# A name is seldom a number, an address, a sentence, or as long as one.
_LIKE_A_VALUE = re.compile(r"^[\d.,:/-]+$|[?!]\s*$| .*\.\s*$|(\S+ ){4}|\w@\w|://|[。？！]")  # noqa: RUF001


def check_header(
    file: OpenFile,
    header: list[str],
    below: list[list[str]],
    line: int,
    titles: int,
    delimiter: str,
) -> None:
    """A line that names a field which the job uses is the header. Another may be a record."""
    if not known_names(header, file.wanted) and (titles or _may_be_record(header, below)):
        raise DoubtfulFileError(
            f"line {line}, `{delimiter.join(header)[:80]}`, may be its header or a record. Set "
            f"input.csv.header_row: 0 if the file has no header, or else {line}",
            header_row=line,
        )
    if titles:
        skipped = f"line {line} is taken for the header, and the lines above it"
        file.note("title", f"{skipped} for a title. To choose another, set input.csv.header_row.")


def _may_be_record(header: list[str], below: list[list[str]]) -> bool:
    """A lone column is the prompt whatever its name, so nothing later would show a wrong header."""
    names = [cell for cell in header if cell.strip()]
    if len(names) == 1:
        return not looks_like_name(names[0], [" ".join(cells).strip() for cells in below])
    return any(map(_LIKE_A_VALUE.search, header))


def header_index(numbered: list[tuple[int, list[str]]], wanted: set[str]) -> int:
    """Finds the first row that names fields the job uses, or else the first that is no title."""
    rows = [cells for _, cells in numbered]
    known = [known_names(cells, wanted) for cells in rows[:_TITLE_ROWS]]
    usual = Counter(map(_width, rows)).most_common(1)[0][0]
    for index, count in enumerate(known):
        if count and (count == max(known) or _width(rows[index]) >= usual):
            # Below a row that could be the header, a cell may only happen to be a field's name.
            rivals = [cells for cells in rows[:index] if _width(cells) >= usual]
            is_set_apart = index and numbered[index][0] - numbered[index - 1][0] > 1
            has_rival = rivals and (len(rivals) > 2 or all(" " not in c.strip() for c in rivals[0]))
            is_needed = known_names(rows[index], wanted - _GUESSED_NAMES)
            is_titled = index == 1 and usual == 1 and normal(rows[1][0]) in ("prompt", "messages")
            if (
                not has_rival
                or is_titled
                or is_set_apart
                or count > 1
                or (is_needed and not any(known[:index]))
            ):
                return index
    wide = (n for n, cells in enumerate(rows[:_TITLE_ROWS]) if _width(cells) >= usual)
    index = next(wide, 0)
    is_names = all(len(cell) < 60 and not cell.startswith(" ") for cell in rows[index])
    return index if is_names else 0


def known_names(cells: list[str], wanted: set[str]) -> int:
    return len({normal(cell) for cell in cells if 0 < len(cell) < 200} & wanted)


def _width(cells: list[str]) -> int:
    return max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)


def field_names(header: list[str], wanted: set[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header[: _width(header) or None], 1):
        name = cell.strip() or f"column_{number}"
        if name in names and normal(name) in wanted:
            raise UnreadableFileError(f"it has two columns named `{name}`. Rename one")
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)
