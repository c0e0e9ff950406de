"""Reads a stored file as a stream of inflated bytes, in bounded memory."""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from fsspec.compression import compr

from batchgen.errors import BatchgenError, UnreadableFileError

MAX_RECORD_BYTES = 64 << 20
HEAD_BYTES = 256 << 10
BLOCK_BYTES = 4 << 20

# A compressed file is known by its first bytes, because people's file names cannot be trusted.
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"\xfd7zXZ\0": "xz",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class StreamWithHead(NamedTuple):
    stream: BinaryIO
    head: bytes  # its first bytes, which are still to be read from `stream`


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")  # of the current chunk

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._rest = memoryview(chunk)
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def inflated(stream: BinaryIO) -> StreamWithHead:
    """Returns a file's bytes, inflated if they are compressed."""
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    if head.startswith(_LFS_POINTER):
        raise UnreadableFileError("it is a Git LFS pointer, and not the data. Run `git lfs pull`")
    for signature, name in _COMPRESSIONS.items():
        if re.match(signature, head):
            decompressor = compr[name](stream, mode="rb")
            return stream_of(_inflated_blocks(decompressor))
    return StreamWithHead(stream, head)


def _inflated_blocks(decompressor: BinaryIO) -> Iterator[bytes]:
    try:
        yield from blocks(decompressor)
    except BatchgenError:
        raise
    except Exception as error:  # each codec has its own exception class
        raise OSError(error) from None


def blocks(stream: BinaryIO) -> Iterator[bytes]:
    while block := stream.read(HEAD_BYTES):
        yield block


def stream_of(chunks: Iterator[bytes]) -> StreamWithHead:
    """Joins chunks into a stream, which cannot seek."""
    stream = io.BufferedReader(_ChunkStream(chunks), 2 * HEAD_BYTES)
    return StreamWithHead(stream, stream.peek(HEAD_BYTES))
