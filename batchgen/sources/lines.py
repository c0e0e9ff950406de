"""Reads a stream as lines of text: by its byte-order mark, else as the job says, else as UTF-8."""

import codecs
import json
import math
from collections.abc import Iterator
from typing import BinaryIO

from batchgen.errors import DoubtfulFileError, UnreadableFileError
from batchgen.sources.streams import BLOCK_BYTES, MAX_RECORD_BYTES, blocks, stream_of

_ENCODINGS_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")  # zip, old Office and PDF
_CHECKED_CHARACTERS = 1024
_KEPT_BYTES_OF_LONG_LINE = 1000


class Lines:
    """Counts lines and bytes as it goes, so that a later reader can pick up where it stopped."""

    def __init__(self, stream: BinaryIO, head: bytes, encoding: str | None, is_piece: bool) -> None:
        """`head` is the stream's first bytes, and `encoding` is the job's setting."""
        self._stream = stream
        self._is_piece = is_piece
        self.line = 0
        self.offset = 0
        self.end = math.inf  # no line that begins at this offset or later is read

        self._detected_encoding = json.detect_encoding(head)
        if self._detected_encoding in _ENCODINGS_WITH_MARK:
            encoding = self._detected_encoding
        self._file_encoding = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        self._stream_encoding = self._file_encoding
        self.head = self._decoded_head(head).removeprefix("\ufeff").encode()  # always in UTF-8

        if "\n".encode(self._file_encoding) != b"\n":  # lines cannot be split before decoding
            self._recode_as_utf8()
        if _has_classic_mac_endings(self.head):
            self._convert_line_endings()
        if head.startswith(codecs.BOM_UTF8):
            self.skip_to(len(codecs.BOM_UTF8), line=0)

    def _recode_as_utf8(self) -> None:
        texts = self._decoded(blocks(self._stream), self._file_encoding)
        self._stream = stream_of(text.encode() for text in texts).stream
        self._stream_encoding = "utf-8"

    def _convert_line_endings(self) -> None:
        converted = (block.replace(b"\r", b"\n") for block in blocks(self._stream))
        self._stream = stream_of(converted).stream
        self.head = self.head.replace(b"\r", b"\n")

    @property
    def is_seekable_utf8(self) -> bool:
        """Tells whether the file is stored as plain UTF-8 lines, so any can be reached at once."""
        return self._stream.seekable() and self._stream_encoding == "utf-8"

    def skip_to(self, offset: int, line: int) -> None:
        """Moves forward to a cursor's position."""
        if self._stream_encoding != "utf-8" and not self._is_piece:
            # A stored cursor's offset may count such a file's bytes before or after decoding,
            # so only its line can be trusted.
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
        while self.offset < self.end:
            data = readline(MAX_RECORD_BYTES + 1)
            if not data:
                return
            self.line += 1
            self.offset += len(data)
            if len(data) > MAX_RECORD_BYTES and not data.endswith(b"\n"):
                self._skip_rest_of_line()
            yield data

    def _skip_rest_of_line(self) -> None:
        while data := self._stream.readline(BLOCK_BYTES):
            self.offset += len(data)
            if data.endswith(b"\n"):
                return

    def __iter__(self) -> Iterator[tuple[str, str | None]]:
        """Yields each line with its ending, and what is wrong with it, if anything."""
        for data in self.undecoded():
            if len(data) > MAX_RECORD_BYTES:
                start = data[:_KEPT_BYTES_OF_LONG_LINE].decode(self._stream_encoding, "replace")
                yield start, f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
                continue
            try:
                yield data.decode(self._stream_encoding), None
            except UnicodeError:
                raise self._encoding_error(self.line) from None

    def text_blocks(self) -> Iterator[str]:
        """Yields the rest of the text in blocks, for a format that is not read by the line."""

        def counted() -> Iterator[bytes]:
            for block in blocks(self._stream):
                self.offset += len(block)
                yield block

        return self._decoded(counted(), self._stream_encoding)

    def _decoded_head(self, head: bytes) -> str:
        """Decodes the file's first bytes, and refuses them if they do not look like text."""
        if head.startswith(_BINARY_SIGNATURES):
            raise UnreadableFileError("it is not text or Parquet. Save it as CSV, JSONL or .xlsx")
        text = next(self._decoded(iter([head]), self._file_encoding))
        if _looks_binary(text[:_CHECKED_CHARACTERS]):
            raise self._encoding_error(line=1)
        return text

    def _decoded(self, chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(encoding)()
        line = 1
        try:
            for chunk in chunks:
                text = decoder.decode(chunk)
                yield text
                line += text.count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            # Only a UnicodeDecodeError says where it happened.
            failed_chunk = getattr(error, "object", b"")
            good_bytes = failed_chunk[: getattr(error, "start", 0)]
            line += good_bytes.decode(encoding, "replace").count("\n")
            raise self._encoding_error(line) from None

    def _encoding_error(self, line: int) -> DoubtfulFileError:
        is_utf16_or_32 = self._detected_encoding.endswith(("-le", "-be"))
        likely = self._detected_encoding if is_utf16_or_32 else "cp1252"
        return DoubtfulFileError(
            f"line {line} is not {self._file_encoding.upper()} text. Save the file as UTF-8, "
            f"or set input.csv.encoding to the one that it is in, such as {likely}",
            encoding=likely,
        )


def _has_classic_mac_endings(head: bytes) -> bool:
    """Tells whether lines end in a carriage return alone. A cell may still hold a line feed."""
    return b"\r\n" not in head and head.count(b"\r") > 2 * head.count(b"\n") + 1


def _looks_binary(text: str) -> bool:
    """Text may hold a few stray NULs, but not many, nor any beside other control characters."""
    nuls = text.count("\0")
    if nuls > max(3, len(text) / 4):
        return True
    return nuls > 0 and any(chr(code) in text for code in range(1, 9))
