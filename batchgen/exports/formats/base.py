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


class Options(NamedTuple):
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    allow_cut: bool = False
    columns: Sequence[str] = ()
    messages: str | None = None


class Format(ABC):
    needs_columns = True  # to be worked out from every row
    is_typed = False  # so its columns take the input's types, and must fit every answer
    has_columns = True  # from which `--columns` may choose
    max_rows = math.inf
    needs_requests = False
    leaves_out = False  # some rows, for which `admits` is false

    def __init__(self, state: JobState, columns: Columns, options: Options) -> None:
        self.columns = columns

    @staticmethod
    def statuses(asked: Collection[str], options: Options) -> Collection[str]:
        """Returns those to write, or none for all. Refuses the options that it cannot follow."""
        if options.prompt or options.answer or options.system or options.messages:
            raise UsageError("--messages, --prompt, --answer and --system need --format chat.")
        return asked

    @classmethod
    def require_room(cls, rows: int) -> None:
        if rows > cls.max_rows:
            raise UsageError(
                f"A sheet holds {cls.max_rows:,} rows, and there are more. Nothing was written.\n"
                "Choose fewer with --where, or export as .csv or .parquet."
            )

    def marked(self, rows: pa.Table) -> pa.Table:
        """Adds any column that `admits` needs."""
        return rows

    def admits(self, fields: JsonObject) -> bool:
        return True

    @property
    def left_out(self) -> str:
        """Says what `admits` has left out, if anything."""
        return ""

    @abstractmethod
    def write(self, file: IO[bytes], tables: Iterable[pa.Table]) -> None: ...


def column_names(given: str | Sequence[str] | None) -> list[str]:
    """Takes a list, or names with commas between them."""
    if given is None:
        return []
    names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]
    if not any(names):
        raise UsageError("--columns names no column. Write it as in: --columns id,text")
    return list(filter(None, names))
