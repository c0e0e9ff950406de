"""Turns a request's body into what it is compared by, in a window and across a job."""

import hashlib
import re
import struct
import zlib

from batchgen.order.ordering import CACHE_BLOCK_BYTES

# An image costs the engine about as much as this much text.
_MEDIA_BYTES = 2048
_MEDIA = re.compile(rb'_url":\{[^{}]*?"url":"([^"]*)"')

# A key has a *mark*, which is a short hash, for the prefix of each of these lengths. The lengths
# stay close together for as far as a system prompt may reach, and then they double.
_PREFIX_LENGTHS = [
    *range(64, 2048, 64),
    *range(2048, 1 << 17, 256),
    *(1 << n for n in range(17, 32)),
]
_MARK_BYTES = 2
_CHECKSUM_BYTES = 4


def sort_text(body: bytes) -> bytes:
    """Pads the body, so that a shared adapter or a shared first image counts as a shared prefix."""
    media = None
    if body.find(b'_url":{') >= 0:  # far faster than the regular expression
        media = _MEDIA.search(body)
    if media:
        # The engine encodes an image once wherever it stands, so it goes before a short question.
        insert_at = media.start()
        turn_start = body.rfind(b'{"role":', 0, insert_at)
        if turn_start > 0 and insert_at - turn_start < _MEDIA_BYTES:
            insert_at = turn_start + 2  # just after the turn's `{"`
        stand_in = hashlib.shake_128(media[1]).digest(_MEDIA_BYTES)
        body = body[:insert_at] + stand_in + body[insert_at:]
    # A body begins with the name of its model or adapter, which is padded to whole blocks.
    model, _, rest = body.partition(b'","')
    padding = -len(model) % CACHE_BLOCK_BYTES
    return model.ljust(len(model) + padding) + rest


def sort_key(body: bytes) -> bytes:
    """Returns the marks of ever longer prefixes, and then a checksum of the whole.

    Sorting by these brings shared prefixes together as sorting the bodies would.
    """
    text = sort_text(body)
    marks = []
    checksum = 0
    start = 0
    for end in _PREFIX_LENGTHS:
        checksum = zlib.crc32(text[start:end], checksum)
        if end > len(text):
            break
        marks.append(checksum >> 16)  # its upper two bytes
        start = end
    return struct.pack(f">{len(marks)}HI", *marks, checksum)


def marks_in(key: bytes) -> int:
    return (len(key) - _CHECKSUM_BYTES) // _MARK_BYTES


def shared_marks(a: bytes, b: bytes) -> int:
    """Returns how many marks the two keys begin with alike."""
    size = max(0, min(len(a), len(b)) - _CHECKSUM_BYTES)
    # The highest bit that is set in the XOR is the first one in which they differ.
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    shared_bits = 8 * size - difference.bit_length()
    return shared_bits // (8 * _MARK_BYTES)


def prefix_length(marks: int) -> int:
    """Returns the length of the prefix that so many marks stand for."""
    return _PREFIX_LENGTHS[marks - 1] if marks else 0
