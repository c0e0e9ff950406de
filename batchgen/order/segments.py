"""Writes and reads segments: files of records in key order, from which any range can be fetched.

A segment is a row of compressed blocks, and then an index of them. A block holds whole records, so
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

# A merge reads about one block too many from each of its segments.
BLOCK_BYTES = 128 << 10
BLOCK_RECORDS = 128
_SAMPLES = 16
# A record's place ends its key. So no two keys are equal, and a range can end among duplicates.
_PLACE = struct.Struct(">III")
_SIZE = struct.Struct(">Q")
_CODEC = pa.Codec("zstd", 1)
_decode_block = msgspec.msgpack.Decoder(list[Keyed]).decode
by_key = operator.itemgetter(0)


class Block(msgspec.Struct, array_like=True, gc=False):
    first: bytes
    last: bytes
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
    total, previous = 0, b""
    for key, record in keyed:
        if (key := key[: -_PLACE.size]) != previous:
            length = max(len(record.body), keys.bytes_under(keys.marks_in(key)))
            total += length - keys.bytes_under(keys.shared_marks(previous, key))
            previous = key
    return total


def store(output: Output, window: str, keyed: list[Keyed]) -> Segment | None:
    if not keyed:
        return None
    data, blocks = io.BytesIO(), []
    for held, size in _in_blocks(keyed):
        start = data.tell()
        data.write(_packed(held))
        blocks.append(Block(held[0][0], held[-1][0], start, data.tell(), len(held), size))
    index_at = data.tell()
    data.write(_packed(blocks))
    ref = SegmentRef(f"{window}.{uuid.uuid4().hex[:8]}", index_at, data.tell())
    output.storage.put(output.segment_url(ref), data.getvalue())
    # Without the random shift, all segments would offer the same few keys.
    shift = random.random()
    samples = [keyed[int((n + shift) * len(keyed)) // _SAMPLES][0] for n in range(_SAMPLES)]
    return Segment(ref, len(keyed), sum(block.size for block in blocks), samples)


def read_index(output: Output, ref: SegmentRef) -> list[Block]:
    data = _read(output, ref, ref.index_at, ref.size)
    return msgspec.msgpack.decode(_unpacked(data), type=list[Block])


def fetch(output: Output, ref: SegmentRef, blocks: list[Block]) -> Iterator[Keyed]:
    """Fetches neighbouring blocks in one request now, and decodes them as they are asked for."""
    at = blocks[0].start
    data = memoryview(_read(output, ref, at, blocks[-1].end))
    return (
        keyed
        for block in blocks
        for keyed in _decode_block(_unpacked(data[block.start - at : block.end - at]))
    )


def _in_blocks(keyed: list[Keyed]) -> Iterator[tuple[list[Keyed], int]]:
    """A large record has a block to itself, so only the merge that it belongs to reads it."""
    start = size = 0
    for at, (_, record) in enumerate(keyed):
        own = record.size
        if at > start and (size + own > BLOCK_BYTES or at - start == BLOCK_RECORDS):
            yield keyed[start:at], size
            start, size = at, 0
        size += own
    yield keyed[start:], size


def _packed(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return _SIZE.pack(len(data)) + bytes(_CODEC.compress(data, asbytes=True))


def _unpacked(data: bytes | memoryview) -> bytes:
    (size,) = _SIZE.unpack_from(data)
    return bytes(_CODEC.decompress(data[_SIZE.size :], size, asbytes=True))


def _read(output: Output, ref: SegmentRef, start: int, end: int) -> bytes:
    data = output.storage.read(url := output.segment_url(ref), start, end)
    if data is None or len(data) != end - start:
        raise StorageError(f"{url} is missing or cut off. Restore it, or choose a new output.path.")
    return data
