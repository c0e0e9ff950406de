"""Reads plain lines of text, and holds what every text format has in common."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Iterator

from batchgen.sources.base import OpenFile, Quota, RawRecord, Source, unparsed
from batchgen.sources.parquet_files import Parquet, is_parquet
from batchgen.state.documents import Cursor
from batchgen.storage.base import in_parallel

BLANK = " \t\r\n\ufeff\x1a"  # with a byte-order mark, and the end-of-file mark of DOS
_PROBED_RECORDS = 8


class TextFormat(Source):
    def for_file(self, file: OpenFile) -> Source:
        if is_parquet(file.head):  # whatever the file is called
            return Parquet()
        return self

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not file.head:
            return iter(())
        return self.read_text(file, start)

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Reads lines from all over the file, if it is large and a record is a line."""
        is_large = file.file.size > 2 * quota.records * quota.record_bytes
        if not (is_large and file.lines.is_seekable_utf8):
            return super().sample(file, quota)
        records = itertools.islice(self.read(file, Cursor()), _PROBED_RECORDS)
        numbers = [raw.line for raw in records]
        is_one_per_line = len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1
        if not is_one_per_line:
            return super().sample(file.reopened(), quota)
        header_lines = file.lines.head.split(b"\n")[: numbers[0] - 1]
        header = b"".join(line + b"\n" for line in header_lines)
        return self._sample_lines(file, header, quota)

    def _sample_lines(
        self, file: OpenFile, header: bytes, quota: Quota
    ) -> Iterator[tuple[float, RawRecord]]:
        """Joins whole lines from evenly spread places, and reads them as a file of their own."""
        places = max(1, min(quota.places, quota.records // 2))
        stride = file.file.size // places
        records_per_place = quota.records / places + 1  # one is lost to the cut lines at the ends
        length = min(stride, int(records_per_place * quota.record_bytes))
        starts = [n * stride + quota.dice.randint(0, stride - length) for n in range(places)]

        def whole_lines(start: int) -> bytes:
            data = file.storage.read(file.file.url, start, start + length) or b""
            after_first_break = data.find(b"\n") + 1
            after_last_break = data.rfind(b"\n") + 1
            return data[after_first_break:after_last_break]

        chunks = [header, *in_parallel(whole_lines, starts)]
        last_lines = list(itertools.accumulate(chunk.count(b"\n") for chunk in chunks))
        joined = file.reopened(b"".join(chunks))
        del chunks  # so that the text is not held twice
        for raw in self.read(joined, Cursor()):
            place = bisect.bisect_left(last_lines, raw.line) - 1  # the header is the first chunk
            yield starts[place] / file.file.size, raw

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
