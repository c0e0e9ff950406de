"""Finds the header among a table's first rows. The names that the job uses point to it.

csv.Sniffer, DuckDB and CleverCSV would misread a single column, a title or an apostrophe.
"""

import re
from collections import Counter

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.sources.base import OpenFile
from batchgen.sources.names import normal

SAMPLE_ROWS = 60
_MAX_HEADER_POSITION = 20  # among the rows that are not blank
_MAX_MATCHED_CHARACTERS = 200  # a cell this long is not compared with the job's field names
_MAX_NAME_CHARACTERS = 60
_MIN_SENTENCE_WORDS = 3
# A job looks for these fields even if the job file does not name them.
_DEFAULT_NAMES = frozenset({"body", "messages", "prompt", "id", "custom_id"})
# A name is seldom a number, an address, a sentence, or as long as one.
_LIKE_A_VALUE = re.compile(r"^[\d.,:/-]+$|[?!]\s*$| .*\.\s*$|(\S+ ){4}|\w@\w|://|[。？！]")  # noqa: RUF001
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|[a-z]+([A-Z][a-z]+)+")  # snake_case or camelCase
# The words that columns are usually called.
_USUAL_WORDS = frozenset(
    """
    abstract address answer article body caption category chat city claim client code column
    comment company complaint content context conversation country customer data description
    detail dialogue doc document email english entry example feedback field file full headline idea
    image input instruction issue item keyword label line link message name note original paragraph
    passage path phrase post problem product prompt queries query question quote raw remark reply
    request response review sample search sentence snippet source statement story string subject
    summary support survey task term text theme ticket title topic transcript tweet url user
    utterance value word
    """.split()  # noqa: SIM905
)


def header_index(sample: list[tuple[int, list[str]]], wanted: set[str]) -> int:
    """Picks the header among rows that are not blank, each given as its line and its cells.

    It is the first row that names fields which the job uses, or else the first that is no title.
    """
    rows = [cells for _, cells in sample]
    usual_width, _ = Counter(map(_width, rows)).most_common(1)[0]
    index = _row_with_job_fields(sample, wanted, usual_width)
    if index is not None:
        return index
    for index, cells in enumerate(rows[:_MAX_HEADER_POSITION]):
        if _width(cells) >= usual_width:  # a title is narrower than its table
            return index if all(map(_could_be_name, cells)) else 0
    return 0


def _row_with_job_fields(
    sample: list[tuple[int, list[str]]], wanted: set[str], usual_width: int
) -> int | None:
    lines = [line for line, _ in sample]
    rows = [cells for _, cells in sample[:_MAX_HEADER_POSITION]]
    counts = [count_job_fields(cells, wanted) for cells in rows]
    for index, cells in enumerate(rows):
        count = counts[index]
        if not count:
            continue
        if count < max(counts) and _width(cells) < usual_width:
            continue
        if count > 1 or not _may_hold_header(rows[:index], usual_width):
            return index

        # A row above could be the header, and this one a record whose cell only happens to be a
        # field's name. So it takes one more sign.
        follows_blank_line = lines[index] - lines[index - 1] > 1
        is_under_title = index == 1 and usual_width == 1
        is_lone_prompt = is_under_title and normal(cells[0]) in ("prompt", "messages")
        is_named_by_job = count_job_fields(cells, wanted - _DEFAULT_NAMES) > 0
        is_first_match = not any(counts[:index])
        if follows_blank_line or is_lone_prompt or (is_named_by_job and is_first_match):
            return index
    return None


def _may_hold_header(rows: list[list[str]], usual_width: int) -> bool:
    """Tells whether these rows could be the start of the table, and not only its title."""
    wide_rows = [cells for cells in rows if _width(cells) >= usual_width]
    if not wide_rows:
        return False
    has_only_single_words = all(" " not in cell.strip() for cell in wide_rows[0])
    return has_only_single_words or len(wide_rows) > 2


def _could_be_name(cell: str) -> bool:
    return len(cell) < _MAX_NAME_CHARACTERS and not cell.startswith(" ")


def count_job_fields(cells: list[str], wanted: set[str]) -> int:
    """Counts the fields that the job uses among the cells of a row."""
    names = {normal(cell) for cell in cells if 0 < len(cell) < _MAX_MATCHED_CHARACTERS}
    return len(names & wanted)


def _width(cells: list[str]) -> int:
    """Returns the number of cells up to the last that is not blank."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def check_header(
    file: OpenFile,
    header: list[str],
    below: list[list[str]],
    *,
    line: int,
    line_word: str,
    title_rows: int,
    delimiter: str,
) -> None:
    """Refuses a header that may be a record, and notes a title that is skipped.

    A line that names a field which the job uses is always accepted. `line_word` is what a person
    calls a line of this file.
    """
    if not count_job_fields(header, file.wanted) and (title_rows or _may_be_record(header, below)):
        raise DoubtfulFileError(
            f"{line_word} {line}, `{delimiter.join(header)[:80]}`, may be its header or a record. "
            f"Set input.csv.header_row: 0 if the file has no header, or else {line}",
            header_row=line,
        )
    if title_rows:
        skipped = f"{line_word} {line} is taken for the header, and the {line_word}s above it"
        file.note("title", f"{skipped} for a title. To choose another, set input.csv.header_row.")


def _may_be_record(header: list[str], below: list[list[str]]) -> bool:
    names = [cell for cell in header if cell.strip()]
    if len(names) == 1:
        # A lone column is the prompt whatever its name, so nothing later would show a mistake.
        values = [" ".join(cells).strip() for cells in below]
        return not _looks_like_name(names[0].strip(), values)
    return any(map(_LIKE_A_VALUE.search, header))


def _looks_like_name(text: str, values: list[str]) -> bool:
    """A lone column's name is made of the usual words, or is unlike all the values below it."""
    if _is_usual_words(text):
        similar_values = sum(map(_is_usual_words, values))
        return similar_values <= len(values) / 2
    if not values:
        return False
    if _IDENTIFIER.fullmatch(text):
        return all(len(value.split()) > 1 for value in values)
    return text.isalpha() and all(len(value.split()) >= _MIN_SENTENCE_WORDS for value in values)


def _is_usual_words(text: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text.strip())  # splits camelCase
    words = re.split(r"[\s_-]+", spaced.lower())
    return all(word in _USUAL_WORDS or word.removesuffix("s") in _USUAL_WORDS for word in words)


def field_names(header: list[str], wanted: set[str]) -> list[str]:
    """Gives each column a distinct name. Blank cells at the end of a header get none."""
    width = _width(header) or len(header)  # a header that is all blank stands for no header
    names: dict[str, None] = {}  # an ordered set
    for number, cell in enumerate(header[:width], 1):
        name = cell.strip() or f"column_{number}"
        if name in names and normal(name) in wanted:
            raise UnreadableFileError(f"it has two columns named `{name}`. Rename one")
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)
