"""Defines what a source of records does: it lists a snapshot, and reads from a cursor."""

import io
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.sources import listing, streams
from batchgen.sources.lines import Lines
from batchgen.sources.names import FieldNames
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor, InputFile, Piece
from batchgen.storage.base import Storage
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for

# This much is inflated to learn a file's compression ratio: far more than a codec reads ahead.
_TRIAL_BYTES = 8 << 20


class RawRecord(msgspec.Struct, frozen=True, gc=False):
    fields: JsonObject  # for a record that could not be parsed, its text under "raw"
    problem: str | None  # why the record is invalid, if it is
    line: int  # where it starts, from 1; its row from 1 in a format with no lines
    size: int  # roughly, in bytes
    # It is a row of another job. `line` is then its row in the part before any row was removed.
    is_result: bool = False
    has_cells: bool = False  # its values are text only because the format has no other types


class Quota(NamedTuple):
    """Says what a sample takes from one file."""

    records: int  # about how many to take
    file_records: float  # about how many the file has
    record_bytes: float  # the mean size of a record
    places: int  # at how many places to read, if the file can be read from any offset
    scan_bytes: float  # how far to read, if it can only be read from its start
    dice: random.Random


def unparsed(text: str, problem: str, line: int) -> RawRecord:
    """Makes an invalid record. `problem` completes a sentence such as "Line 3 ..."."""
    return RawRecord({"raw": text.rstrip("\r\n")}, f"Line {line} {problem}.", line, len(text))


def pieces_between(bounds: list[int], unit: Literal["rows", "bytes"]) -> list[Piece]:
    spans = list(itertools.pairwise(sorted(set(bounds))))
    return [Piece(index, len(spans), start, end, unit) for index, (start, end) in enumerate(spans)]


class Needs(Protocol):
    """Tells a source which fields the job uses, and collects the source's notes for the user."""

    names: FieldNames
    takes_failed: bool  # the job also reads another job's rows that are not `ok`
    sees_any_field: bool  # the job may use a field that is not in `names`

    def fields_needed(self, names: list[str], source: str) -> list[str]:
        """Returns those of a file's fields whose values matter. The others may be left null."""

    def note(self, kind: str, text: str) -> None:
        """Records something that was skipped, ignored or assumed."""


class OpenFile:
    """Gives a source one file of a snapshot. Nothing is fetched until the source asks for it."""

    def __init__(
        self,
        file: InputFile,
        spec: InputSpec,
        needs: Needs,
        content: bytes | None = None,
        piece: Piece | None = None,
        block_bytes: int = streams.BLOCK_BYTES,
        storage: Storage | None = None,
    ) -> None:
        """Reads `content` if it is given, or else fetches `block_bytes` at a time from storage.

        With a `piece`, reading stops at the piece's end.
        """
        self.file = file
        self.spec = spec
        self.needs = needs
        self.piece = piece
        self._content = content
        self._block_bytes = block_bytes
        self.storage = storage or storage_for(file.url, spec.storage_options)
        self.wanted = needs.names.normal_forms  # the fields that the job uses
        self.sheet_row = 0  # of the latest record that was read from a workbook

    def reopened(self, content: bytes | None = None) -> "OpenFile":
        """Returns the file from its start again, or with other content."""
        return OpenFile(
            self.file,
            self.spec,
            self.needs,
            content=content,
            piece=self.piece,
            block_bytes=self._block_bytes,
            storage=self.storage,
        )

    @cached_property
    def stored(self) -> BinaryIO:
        """The file's bytes as they are stored, which may be compressed."""
        if self._content is not None:
            return io.BytesIO(self._content)
        return open_file(self.storage, self.file.url, self.file.size, self._block_bytes)

    @cached_property
    def _inflated(self) -> streams.StreamWithHead:
        return streams.inflated(self.stored)

    @property
    def stream(self) -> BinaryIO:
        """The file's bytes, inflated. This is `stored` itself unless they are compressed."""
        return self._inflated.stream

    @property
    def head(self) -> bytes:
        """The first bytes of `stream`."""
        return self._inflated.head

    @cached_property
    def lines(self) -> Lines:
        return Lines(self.stream, self.head, self.spec.csv.encoding, is_piece=bool(self.piece))

    def note(self, kind: str, text: str) -> None:
        self.needs.note(kind, f"{self.file.url}: {text}")

    def position(self) -> tuple[int, int]:
        """Returns how many lines and bytes of text have been read, or how many rows of a sheet."""
        if "lines" in vars(self):  # the cached property has been used, so the file is text
            return self.lines.line, self.lines.offset
        return self.sheet_row, 0


class Source(ABC):
    """Reads one value of `input.format`. A new source is one file, and one line in `SOURCES`."""

    extensions: ClassVar[tuple[str, ...]] = ()  # `auto` picks this source for them
    lists_empty_files: ClassVar[bool] = False

    def list_files(self, path: str, spec: InputSpec) -> listing.Matches:
        """Returns the files that one entry of `input.path` holds now, in input order."""
        return listing.match(storage_for(path, spec.storage_options), path)

    def for_file(self, file: OpenFile) -> "Source":
        """Returns the source that really reads this file."""
        return self

    def split(self, file: OpenFile, count: int) -> list[Piece]:
        """Returns about `count` pieces, or none if the file can only be read from its start."""
        return []

    def count(self, file: OpenFile) -> Cursor:
        """Counts the records and lines of a piece whose unit is bytes, and finds its end offset."""
        raise NotImplementedError

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        size: float = file.file.size
        if file.stream is not file.stored:  # it is compressed
            trial = file.reopened()
            inflated_bytes = len(trial.stream.read(_TRIAL_BYTES))
            size *= inflated_bytes / trial.stored.tell()
        return max(1, size / record_bytes)

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Yields records at random, each with the share of the file that comes before it."""
        file_bytes = quota.file_records * quota.record_bytes
        rate = quota.records * quota.record_bytes / min(file_bytes, quota.scan_bytes)
        scanned_bytes = 0
        for raw in self.read(file, Cursor()):
            if quota.dice.random() < rate:
                yield min(1, scanned_bytes / file_bytes), raw
            scanned_bytes += raw.size
            if scanned_bytes > quota.scan_bytes:
                return

    @abstractmethod
    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        """Yields the records from `start` on. Raises UnreadableFileError if the file is damaged."""
