"""Reads plain lines of text, and holds what every text format has in common."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Iterator

from batchgen.sources.base import OpenFile, Quota, RawRecord, Source, unparsed
from batchgen.sources.parquet_files import Parquet, is_parquet
from batchgen.state.documents import Cursor
from batchgen.storage.base import in_parallel

BLANK = " \t\r\n\ufeff\x1a"
_LOOK_RECORDS = 8


class TextFormat(Source):
    def for_file(self, file: OpenFile) -> Source:
        return Parquet() if is_parquet(file.head) else self  # whatever it is called

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return self.read_text(file, start) if file.head else iter(())

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Reads lines from all over the file, if it is large and a record is a line."""
        if file.file.size > 2 * quota.records * quota.record_bytes and file.lines.is_as_stored:
            first = [raw.line for raw in itertools.islice(self.read(file, Cursor()), _LOOK_RECORDS)]
            if len(first) > 1 and first[-1] - first[0] == len(first) - 1:
                header = file.lines.head.split(b"\n")[: first[0] - 1]
                return self._scattered(file, b"".join(line + b"\n" for line in header), quota)
            file = file.reopened()
        return super().sample(file, quota)

    def _scattered(
        self, file: OpenFile, header: bytes, quota: Quota
    ) -> Iterator[tuple[float, RawRecord]]:
        """Joins whole lines from evenly spread places, and reads them as a file of their own."""
        places = max(1, min(quota.places, quota.records // 2))
        stride = file.file.size // places
        length = min(stride, int((quota.records / places + 1) * quota.record_bytes))
        starts = [n * stride + quota.dice.randint(0, stride - length) for n in range(places)]

        def whole_lines(start: int) -> bytes:
            data = file.storage.read(file.file.url, start, start + length) or b""
            return data[data.find(b"\n") + 1 : data.rfind(b"\n") + 1]

        chunks = [header, *in_parallel(whole_lines, starts)]
        last_lines = list(itertools.accumulate(chunk.count(b"\n") for chunk in chunks))
        joined = file.reopened(b"".join(chunks))
        del chunks
        for raw in self.read(joined, Cursor()):
            yield starts[bisect.bisect_left(last_lines, raw.line) - 1] / file.file.size, raw

    @abstractmethod
    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        """Does what `read` does, for a file that is known to be text."""


class PlainText(TextFormat):
    extensions = ("txt",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        lines = file.lines
        lines.skip_to(start.offset, start.line)
        for text, problem in lines:
            if problem:
                yield unparsed(text, problem, lines.line)
            elif text.strip(BLANK):
                yield RawRecord({"text": text.rstrip("\r\n")}, None, lines.line, len(text))
