"""Writes and reads segments: files of records in key order, from which any range can be fetched.

A segment is a series of compressed blocks, and then their index. A block holds whole records, so
a text that is both in the request and among the kept fields compresses to little more than one.
"""

import io
import operator
import random
import struct
import uuid
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from batchgen.errors import StorageError
from batchgen.order import keys
from batchgen.records import Record
from batchgen.state.documents import Segment, SegmentRef
from batchgen.state.output import Output

Keyed = tuple[bytes, Record]

# Blocks are small, because a merge reads about one too many from each of its segments.
BLOCK_BYTES = 128 << 10
BLOCK_RECORDS = 128
_SAMPLES = 16  # keys from each segment, by which an exchange chooses its ranges
# A key ends in its record's place: the group, the window and the index in the window. So no two
# keys are equal, and a range can end among duplicates.
_PLACE = struct.Struct(">III")
_SIZE = struct.Struct(">Q")  # comes before compressed data, and gives its size once decompressed
_CODEC = pa.Codec("zstd", 1)
_decode_block = msgspec.msgpack.Decoder(list[Keyed]).decode
by_key = operator.itemgetter(0)


class Block(msgspec.Struct, array_like=True, gc=False):
    """Describes a block in a segment's index."""

    # Its lowest and its highest key.
    first: bytes
    last: bytes
    # Its offsets in the file.
    start: int
    end: int
    records: int
    size: int  # of its records in memory


def with_keys(records: list[Record], group: int, window: int) -> list[Keyed]:
    """Returns a window's records in key order."""
    keyed = [
        (keys.sort_key(record.body) + _PLACE.pack(group, window, n), record)
        for n, record in enumerate(records)
    ]
    return sorted(keyed, key=by_key)


def new_bytes(keyed: list[Keyed]) -> int:
    """Returns how many of the requests' bytes do not repeat the request before."""
    total = 0
    previous = b""
    for key, record in keyed:
        request_key = key[: -_PLACE.size]
        if request_key == previous:
            continue
        length = max(len(record.body), keys.prefix_length(keys.marks_in(request_key)))
        total += length - keys.prefix_length(keys.shared_marks(previous, request_key))
        previous = request_key
    return total


def store(output: Output, window: str, keyed: list[Keyed]) -> Segment | None:
    """Stores the records, which are in key order. Returns None if there are none."""
    if not keyed:
        return None
    file = io.BytesIO()
    blocks = []
    for in_block, size in _in_blocks(keyed):
        first_key, _ = in_block[0]
        last_key, _ = in_block[-1]
        start = file.tell()
        file.write(_compress(in_block))
        blocks.append(Block(first_key, last_key, start, file.tell(), len(in_block), size))
    index_at = file.tell()
    file.write(_compress(blocks))
    ref = SegmentRef(f"{window}.{uuid.uuid4().hex[:8]}", index_at, file.tell())
    output.storage.put(output.segment_url(ref), file.getvalue())
    return Segment(
        ref=ref,
        records=len(keyed),
        size=sum(block.size for block in blocks),
        samples=_sample_keys(keyed),
    )


def _sample_keys(keyed: list[Keyed]) -> list[bytes]:
    # Without the random shift, all segments would offer the same few keys.
    shift = random.random()
    samples = []
    for n in range(_SAMPLES):
        key, _ = keyed[int((n + shift) * len(keyed)) // _SAMPLES]
        samples.append(key)
    return samples


def read_index(output: Output, ref: SegmentRef) -> list[Block]:
    data = _read(output, ref, ref.index_at, ref.size)
    return msgspec.msgpack.decode(_decompress(data), type=list[Block])


def fetch(output: Output, ref: SegmentRef, blocks: list[Block]) -> Iterator[Keyed]:
    """Fetches neighbouring blocks in one request now, and decodes them as they are asked for."""
    start = blocks[0].start
    data = memoryview(_read(output, ref, start, blocks[-1].end))

    def decode() -> Iterator[Keyed]:
        for block in blocks:
            compressed = data[block.start - start : block.end - start]
            yield from _decode_block(_decompress(compressed))

    return decode()


def _in_blocks(keyed: list[Keyed]) -> Iterator[tuple[list[Keyed], int]]:
    """Yields each block's records, and their size.

    A large record has a block to itself, so only the merge that it belongs to reads it.
    """
    start = 0
    block_size = 0
    for index, (_, record) in enumerate(keyed):
        record_size = record.size
        is_full = block_size + record_size > BLOCK_BYTES or index - start == BLOCK_RECORDS
        if is_full and index > start:
            yield keyed[start:index], block_size
            start = index
            block_size = 0
        block_size += record_size
    yield keyed[start:], block_size


def _compress(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return _SIZE.pack(len(data)) + bytes(_CODEC.compress(data, asbytes=True))


def _decompress(data: bytes | memoryview) -> bytes:
    (size,) = _SIZE.unpack_from(data)
    return bytes(_CODEC.decompress(data[_SIZE.size :], size, asbytes=True))


def _read(output: Output, ref: SegmentRef, start: int, end: int) -> bytes:
    url = output.segment_url(ref)
    data = output.storage.read(url, start, end)
    if data is None or len(data) != end - start:
        raise StorageError(f"{url} is missing or cut off. Restore it, or choose a new output.path.")
    return data
