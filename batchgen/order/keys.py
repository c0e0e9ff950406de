"""Turns a request's body into what it is compared by, in a window and across a job."""

import hashlib
import re
import struct
import zlib

from batchgen.order.ordering import STEP_BYTES

# An image costs the engine about as much as this much text.
_MEDIA_BYTES = 2048
_MEDIA = re.compile(rb'_url":\{[^{}]*?"url":"([^"]*)"')
# A key has a mark for each of these lengths. They stay close for as long as a system prompt may be.
_ENDS = [*range(64, 2048, 64), *range(2048, 1 << 17, 256), *(1 << n for n in range(17, 32))]
_MARK_BYTES = 2
_CHECKSUM_BYTES = 4


def sort_text(body: bytes) -> bytes:
    """Pads the body so that an adapter, and a chat's first image, weigh as a shared prefix does."""
    if body.find(b'_url":{') >= 0 and (media := _MEDIA.search(body)):
        # The engine encodes an image once wherever it stands, so it goes before a short question.
        turn = body.rfind(b'{"role":', 0, media.start())
        at = turn + 2 if turn > 0 and media.start() - turn < _MEDIA_BYTES else media.start()
        body = body[:at] + hashlib.shake_128(media[1]).digest(_MEDIA_BYTES) + body[at:]
    model, _, rest = body.partition(b'","')
    return model.ljust(len(model) + -len(model) % STEP_BYTES) + rest


def sort_key(body: bytes) -> bytes:
    """Returns hashes of ever longer prefixes, and then of the whole.

    Sorting by these brings shared prefixes together as sorting the bodies would.
    """
    text = sort_text(body)
    marks, checksum, start = [], 0, 0
    for end in _ENDS:
        checksum = zlib.crc32(text[start:end], checksum)
        if end > len(text):
            break
        marks.append(checksum >> 16)
        start = end
    return struct.pack(f">{len(marks)}HI", *marks, checksum)


def marks_in(key: bytes) -> int:
    return (len(key) - _CHECKSUM_BYTES) // _MARK_BYTES


def shared_marks(a: bytes, b: bytes) -> int:
    size = max(0, min(len(a), len(b)) - _CHECKSUM_BYTES)
    differing_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * _MARK_BYTES)


def bytes_under(marks: int) -> int:
    """Returns the length of the prefix that so many marks stand for."""
    return _ENDS[marks - 1] if marks else 0
