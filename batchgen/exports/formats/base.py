"""Defines what a format does. A new one is one file, and one line in `FORMATS`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import IO, NamedTuple

import pyarrow as pa

from batchgen.errors import UsageError
from batchgen.exports.columns import Columns
from batchgen.jsontext import JsonObject
from batchgen.state.documents import JobState


class Options(NamedTuple):
    prompt: str | None
    answer: str | None
    allow_cut: bool


class Format(ABC):
    needs_columns = True  # to be worked out from every row
    is_typed = False  # so its columns take the input's types, and must fit every answer
    needs_requests = False
    leaves_out = False  # some rows, for which `admits` is false

    def __init__(self, state: JobState, columns: Columns, options: Options) -> None:
        self.columns = columns

    @staticmethod
    def statuses(asked: Collection[str], options: Options) -> Collection[str]:
        """Returns those to write, or none for all. Refuses the options that it cannot follow."""
        if options.prompt or options.answer:
            raise UsageError("--prompt and --answer need --format chat.")
        return asked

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
