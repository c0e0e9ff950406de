"""Reads a stream as lines of text: by its byte-order mark, else as the job says, else as UTF-8."""

import codecs
import json
import math
from collections.abc import Iterator
from typing import BinaryIO

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.sources.streams import BLOCK_BYTES, MAX_RECORD_BYTES, blocks, with_head

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


class Lines:
    """Counts lines and bytes as it goes, so that a later reader can pick up where it stopped."""

    def __init__(self, stream: BinaryIO, head: bytes, named: str | None, is_piece: bool) -> None:
        self._stream, self._is_piece = stream, is_piece
        self.line = self.offset = 0
        self.end = math.inf  # no line that begins at this offset or later is read
        self._apparent = json.detect_encoding(head)
        encoding = self._apparent if self._apparent in _MARKED else named or "utf-8"
        self._encoding = self._codec = codecs.lookup(encoding).name.removesuffix("-sig")
        self.head = self._checked(head).removeprefix("\ufeff").encode()
        if "\n".encode(self._codec) != b"\n":  # its lines cannot be found in its bytes
            texts = self._decoded(blocks(stream), self._codec)
            self._stream, self._codec = with_head(map(str.encode, texts))[0], "utf-8"
        if b"\r\n" not in self.head and self.head.count(b"\r") > 2 * self.head.count(b"\n") + 1:
            ended = (block.replace(b"\r", b"\n") for block in blocks(self._stream))  # a classic Mac
            self._stream, self.head = with_head(ended)[0], self.head.replace(b"\r", b"\n")
        if head.startswith(codecs.BOM_UTF8):
            self.skip_to(3, 0)

    @property
    def is_as_stored(self) -> bool:
        """Tells whether the stored file is UTF-8 lines, so that any is reached at once."""
        return self._stream.seekable() and self._codec == "utf-8"

    def skip_to(self, offset: int, line: int) -> None:
        if self._codec != "utf-8" and not self._is_piece:
            # Stored cursors count such a file's bytes in two ways, and its lines in one.
            lines = self.undecoded()
            while self.line < line and next(lines, None):
                pass
        elif offset > self.offset:
            if self._stream.seekable():
                self.offset = self._stream.seek(offset)
            while data := self._stream.read(min(BLOCK_BYTES, offset - self.offset)):
                self.offset += len(data)
            self.line = line

    def undecoded(self) -> Iterator[bytes]:
        """Yields each line with its ending. One that is over the limit is cut just past it."""
        readline = self._stream.readline
        while self.offset < self.end and (data := readline(MAX_RECORD_BYTES + 1)):
            self.line += 1
            self.offset += len(rest := data)
            while len(data) > MAX_RECORD_BYTES and rest and not rest.endswith(b"\n"):
                self.offset += len(rest := readline(BLOCK_BYTES))
            yield data

    def __iter__(self) -> Iterator[tuple[str, str | None]]:
        """Yields each line with its ending, and what is wrong with it, if anything."""
        for data in self.undecoded():
            if len(data) > MAX_RECORD_BYTES:
                problem = f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
                yield data[:1000].decode(self._codec, "replace"), problem
                continue
            try:
                yield data.decode(self._codec), None
            except UnicodeError:
                raise self._refusal(self.line) from None

    def texts(self) -> Iterator[str]:
        """Yields the rest in stretches, for a format that is not read by the line."""

        def counted() -> Iterator[bytes]:
            for block in blocks(self._stream):
                self.offset += len(block)
                yield block

        return self._decoded(counted(), self._codec)

    def _checked(self, head: bytes) -> str:
        start = head[:1024]
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
            raise UnreadableFileError("it is not text or Parquet. Save it as CSV, JSONL or .xlsx")
        text = next(self._decoded(iter([head]), self._codec))
        start_of_text = text[:1024]
        if start_of_text.count("\0") > max(3, len(start_of_text) / 4) or (
            "\0" in start_of_text and any(chr(n) in start_of_text for n in range(1, 9))
        ):
            raise self._refusal(1)
        return text

    def _decoded(self, chunks: Iterator[bytes], codec: str) -> Iterator[str]:
        decoder, line = codecs.getincrementaldecoder(codec)(), 1
        try:
            for chunk in chunks:
                yield (text := decoder.decode(chunk))
                line += text.count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            raise self._refusal(line + before.decode(codec, "replace").count("\n")) from None

    def _refusal(self, line: int) -> DoubtfulFileError:
        likely = self._apparent if self._apparent.endswith(("-le", "-be")) else "cp1252"
        return DoubtfulFileError(
            f"line {line} is not {self._encoding.upper()} text. Save the file as UTF-8, or set "
            f"input.csv.encoding to the one that it is in, such as {likely}",
            encoding=likely,
        )
