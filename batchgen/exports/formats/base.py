"""Defines what a format does. A new one is one file, and one line in `FORMATS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import IO, NamedTuple

import pyarrow as pa

from batchgen.errors import UsageError
from batchgen.exports.columns import Columns
from batchgen.jsontext import JsonObject
from batchgen.state.documents import JobState


class FormatOptions(NamedTuple):
    """Holds `--columns`, and the options of `--format chat`."""

    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    allow_cut: bool = False
    columns: Sequence[str] = ()
    messages: str | None = None


class Format(ABC):
    needs_columns = True  # so every row is read beforehand, to find the fields
    is_typed = False  # its columns take the input's types, and must fit every answer
    has_columns = True  # from which `--columns` may choose
    max_rows = math.inf
    needs_requests = False  # so its rows come with the column `reading.REQUEST`
    filters_rows = False  # so `accepts` is asked about each row

    def __init__(self, state: JobState, columns: Columns, options: FormatOptions) -> None:
        self.columns = columns

    @staticmethod
    def statuses_to_write(asked: Collection[str]) -> Collection[str]:
        """`asked` are those of `--status`. An empty collection stands for all."""
        return asked

    @staticmethod
    def check_options(options: FormatOptions) -> None:
        """Refuses the options that this format cannot follow."""
        if options.prompt or options.answer or options.system or options.messages:
            raise UsageError("--messages, --prompt, --answer and --system need --format chat.")

    @classmethod
    def require_room(cls, rows: int) -> None:
        if rows > cls.max_rows:
            raise UsageError(
                f"A sheet holds {cls.max_rows:,} rows, and there are more. Nothing was written.\n"
                "Choose fewer with --where, or export as .csv or .parquet."
            )

    def add_filter_columns(self, rows: pa.Table) -> pa.Table:
        """Adds any column that `accepts` needs."""
        return rows

    def accepts(self, fields: JsonObject) -> bool:
        """Tells whether the row with these fields is fit to be written."""
        return True

    @property
    def left_out_note(self) -> str:
        """Tells the user what `accepts` has left out. It is empty if that is nothing."""
        return ""

    @abstractmethod
    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None: ...


def column_names(given: str | Sequence[str] | None) -> list[str]:
    """Parses `--columns`, which is a list, or names with commas between them."""
    if given is None:
        return []
    entries = given.split(",") if isinstance(given, str) else given
    names = [entry.strip() for entry in entries if entry.strip()]
    if not names:
        raise UsageError("--columns names no column. Write it as in: --columns id,text")
    return names
