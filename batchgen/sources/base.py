"""Defines what a source of records does: it lists a snapshot, and reads from a cursor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO, ClassVar, NamedTuple, Protocol

from batchgen.jsontext import JsonObject
from batchgen.sources import listing, streams
from batchgen.sources.names import FieldNames
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.base import Entry
from batchgen.storage.opening import storage_for


class RawRecord(NamedTuple):
    fields: JsonObject  # for a record that could not be parsed, its text under "raw"
    problem: str | None
    line: int  # where it starts, from 1; its row from 1 in a format with no lines
    size: int


def unparsed(text: str, problem: str, line: int) -> RawRecord:
    return RawRecord({"raw": text.rstrip("\r\n")}, f"Line {line} {problem}.", line, len(text))


class Needs(Protocol):
    """Tells a source which fields the job uses."""

    names: FieldNames

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        """Returns those of a file's fields whose values matter. The others may be left null."""


class OpenFile:
    """Gives a source one file of a snapshot. Nothing is fetched until the source asks for it."""

    def __init__(
        self, file: InputFile, spec: InputSpec, needs: Needs, content: bytes | None = None
    ) -> None:
        self.file, self.spec, self.needs, self._content = file, spec, needs, content
        self.wanted = needs.names.normal_forms

    @cached_property
    def _opened(self) -> tuple[BinaryIO, bytes]:
        storage = storage_for(self.file.url, self.spec.storage_options)
        return streams.open_bytes(storage, self.file, self._content)

    @property
    def stream(self) -> BinaryIO:
        return self._opened[0]

    @property
    def head(self) -> bytes:
        return self._opened[1]

    @cached_property
    def lines(self) -> streams.Lines:
        return streams.Lines(self.stream, self.head, self.spec.csv.encoding)

    def position(self) -> tuple[int, int]:
        """Returns how many lines and bytes have been read, for a file that is read as text."""
        return (self.lines.line, self.lines.offset) if "lines" in vars(self) else (0, 0)


class Source(ABC):
    """Reads one value of `input.format`. A new source is one file, and one line in `SOURCES`."""

    extensions: ClassVar[tuple[str, ...]] = ()  # by which `auto` knows its files

    def list_files(self, path: str, spec: InputSpec) -> list[Entry]:
        """Returns the files that one entry of `input.path` holds now, in input order."""
        return listing.match(storage_for(path, spec.storage_options), path)

    @abstractmethod
    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        """Yields the records from `start` on. Raises UnreadableFileError short of a proper end."""
