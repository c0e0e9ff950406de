"""Reads plain lines of text, and holds what every text format has in common."""

from abc import abstractmethod
from collections.abc import Iterator

from batchgen.sources.base import OpenFile, RawRecord, Source, unparsed
from batchgen.sources.parquet_files import Parquet, is_parquet
from batchgen.state.documents import Cursor

BLANK = " \t\r\n\ufeff\x1a"


class TextFormat(Source):
    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if is_parquet(file.head):  # whatever it is called
            return Parquet().read(file, start)
        return self.read_text(file, start) if file.head else iter(())

    @abstractmethod
    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        """Does what `read` does, for a file that is known to be text."""


class PlainText(TextFormat):
    extensions = ("txt",)

    def read_text(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        lines = file.lines
        lines.skip_to(start.offset, start.line)
        lines.check_encoding()
        for text, problem in lines:
            if problem:
                yield unparsed(text, problem, lines.line)
            elif text.strip(BLANK):
                yield RawRecord({"text": text.rstrip("\r\n")}, None, lines.line, len(text))
