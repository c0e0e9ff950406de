"""Reads a stored file as a stream of inflated UTF-8 lines, in bounded memory."""

import bz2
import codecs
import gzip
import io
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from batchgen.errors import UnreadableFileError

MAX_RECORD_BYTES = 64 << 20
HEAD_BYTES = 256 << 10
BLOCK_BYTES = 4 << 20
# Western text in Windows-1252 has no long runs of accented letters; other alphabets do.
_FOREIGN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}")
# A compressed file is known by its first bytes, because people's file names cannot be trusted.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.input_stream, compression="zstd"),
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_GUESSED = (
    "it is not UTF-8, and is read as Windows-1252 (cp1252). "
    "If its letters come out wrong, set input.csv.encoding."
)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._rest = memoryview(chunk)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def inflated(stream: BinaryIO) -> tuple[BinaryIO, bytes]:
    """Returns a file's bytes, inflated if they are compressed, and the first of them."""
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    if head.startswith(_LFS_POINTER):
        raise UnreadableFileError("it is a Git LFS pointer, and not the data. Run `git lfs pull`")
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, head):
            return _with_head(_blocks(decompress(stream)))
    return stream, head


class Lines:
    """Counts lines and bytes as it goes, so that a later reader can pick up where it stopped."""

    def __init__(
        self, stream: BinaryIO, head: bytes, encoding: str | None, note: Callable[[str, str], None]
    ) -> None:
        self._note = note
        self._stream, self.head = stream, head
        self.line = self.offset = 0
        self.end = math.inf  # no line that begins at this offset or later is read
        named = encoding and codecs.lookup(encoding).name
        if head.startswith(codecs.BOM_UTF8):
            named = "utf-8"
        source = _wide_encoding(head) or named or "utf-8"
        if not source.startswith("utf-8"):
            self._stream, self.head = _with_head(_transcoded(stream, source))
        if b"\0" in self.head[:1024] and re.search(rb"[\x01-\x08\x0e-\x1a]", self.head[:1024]):
            raise UnreadableFileError("it is not text or Parquet. Save it as CSV or JSONL")
        if b"\r" in self.head and self.head.count(b"\r") > 2 * self.head.count(b"\n") + 1:
            blocks = (block.replace(b"\r", b"\n") for block in _blocks(self._stream))
            if b"\r\n" not in self.head:  # lines end as on a classic Mac
                self._stream, self.head = _with_head(blocks)
        self._is_utf8 = bool(named) or not self.head.decode(errors="ignore").isascii()
        if self.head.startswith(codecs.BOM_UTF8):
            self.head = self.head[3:]
            self.skip_to(3, 0)

    @property
    def is_as_stored(self) -> bool:
        """Tells whether offsets are those of the stored file, so that any is reached at once."""
        return self._stream.seekable()

    def check_encoding(self) -> None:
        """Refuse a file that is plainly in some third encoding, which cannot be told on sight."""
        text = self.head.decode(errors="replace")
        if text.count("\ufffd") > 8 and len(_FOREIGN.findall(self.head)) > 1:
            readable = sum(not char.isascii() and char != "\ufffd" for char in text)
            if text.count("\ufffd") > readable:
                raise UnreadableFileError(
                    "it is neither UTF-8 nor Windows-1252. "
                    "Set input.csv.encoding (such as cp1251 or shift_jis), or save it as UTF-8"
                )

    def skip_to(self, offset: int, line: int) -> None:
        if offset <= self.offset:
            return
        if self._stream.seekable():
            self._stream.seek(offset)
            self.offset = offset
        while self.offset < offset and self.read(min(BLOCK_BYTES, offset - self.offset)):
            pass
        self.line = line

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.offset += len(data)
        return data

    def __iter__(self) -> Iterator[tuple[str, str | None]]:
        """Yields each line with its ending, and what is wrong with it, if anything."""
        readline = self._stream.readline
        while self.offset < self.end and (data := readline(MAX_RECORD_BYTES + 1)):
            self.line += 1
            self.offset += len(data)
            if len(data) > MAX_RECORD_BYTES:
                start = data[:1000].decode(errors="replace")
                while data and not data.endswith(b"\n"):
                    data = readline(BLOCK_BYTES)
                    self.offset += len(data)
                yield start, f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
                continue
            try:
                text, problem = data.decode(), None
            except UnicodeDecodeError:
                text, problem = self._decode_legacy(data)
            yield text, problem

    def decoder(self) -> codecs.IncrementalDecoder:
        """Returns a decoder for a format that is not read by the line."""
        legacy = not self._is_utf8 and not self.head[:-3].isascii()
        if legacy:
            self._note("encoding", _GUESSED)
        return codecs.getincrementaldecoder("cp1252" if legacy else "utf-8")()

    def _decode_legacy(self, data: bytes) -> tuple[str, str | None]:
        text = data.decode("cp1252", errors="replace")
        if self._is_utf8 or "\ufffd" in text or _FOREIGN.search(data):
            return data.decode(errors="replace"), "is not valid UTF-8; see input.csv.encoding"
        self._note("encoding", _GUESSED)
        return text, None


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:200:2], head[1:200:2]
    if head.count(0, 0, 200) < 4:  # too few to tell from a stray NUL
        return None
    if odd.count(0) > len(odd) / 2 and even.count(0) < len(even) / 8:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and odd.count(0) < len(odd) / 8:
        return "utf-16-be"
    return None


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    while block := stream.read(HEAD_BYTES):
        yield block


def _transcoded(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    for text in codecs.iterdecode(_blocks(stream), encoding):
        yield text.encode()


def _with_head(chunks: Iterator[bytes]) -> tuple[BinaryIO, bytes]:
    stream = io.BufferedReader(_Chunks(chunks), 2 * HEAD_BYTES)
    return stream, stream.peek(HEAD_BYTES)
