"""Lets all the checks before a run share one read of the input."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import cast

from batchgen.errors import UnreadableFileError
from batchgen.sources.base import Needs, OpenFile, RawRecord
from batchgen.sources.reading import read_records
from batchgen.sources.streams import BLOCK_BYTES, HEAD_BYTES
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.base import Storage
from batchgen.storage.opening import storage_for

MOST_BYTES = 32 << 20
_MOST_RANGES = 6  # of one file: enough for its start, and for Parquet's footer and first rows


class Look(list[InputFile]):
    """Lists input files, and holds the first bytes that were fetched of them.

    A look that is made from another shares those. A job's readers never use them.
    """

    def __init__(self, spec: InputSpec, files: Iterable[InputFile]) -> None:
        super().__init__(files)
        self._spec = spec
        self._fetched: _Fetched = files._fetched if isinstance(files, Look) else _Fetched(spec)

    def only(self, files: Iterable[InputFile]) -> "Look":
        look = Look(self._spec, files)
        look._fetched = self._fetched
        return look

    def open(self, file: InputFile, needs: Needs, block_bytes: int = BLOCK_BYTES) -> OpenFile:
        storage = cast(Storage, self._fetched)  # a source only reads
        return OpenFile(file, self._spec, needs, block_bytes=block_bytes, storage=storage)

    def records(
        self, file: InputFile, needs: Needs, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[RawRecord]:
        """Ends early in a file that cannot be read, which its reader will report."""
        with suppress(UnreadableFileError):
            yield from read_records(self.open(file, needs, block_bytes), Cursor())

    def start(self, file: InputFile, needs: Needs, count: int, size: float) -> Iterator[RawRecord]:
        """Yields the first `count` records, or fewer once they are over `size` bytes."""
        for raw in itertools.islice(self.records(file, needs, HEAD_BYTES), count):
            yield raw
            if (size := size - raw.size) < 0:
                return

    def spread(self, most: int) -> list[InputFile]:
        return self[:: math.ceil(len(self) / most) or 1]

    def forget(self) -> None:
        self._fetched.ranges.clear()


class _Fetched:
    def __init__(self, spec: InputSpec) -> None:
        self._options, self._room = spec.storage_options, MOST_BYTES
        self.ranges: dict[str, list[tuple[int, bytes]]] = {}

    def read(self, url: str, start: int, end: int) -> bytes | None:
        ranges, held = self.ranges.get(url, []), b""
        for first, data in sorted(ranges):
            if first <= (at := start + len(held)):
                held += data[at - first : end - first]
        if (start := start + len(held)) >= end:
            return held
        rest = storage_for(url, self._options).read(url, start, end)
        if rest and len(rest) <= self._room and len(ranges) < _MOST_RANGES:
            self._room -= len(rest)
            self.ranges[url] = [*ranges, (start, rest)]
        return None if rest is None else held + rest
