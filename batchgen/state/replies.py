"""Keeps the replies that programs have had, so that a retry pays only for new requests.

A reply is stored under a digest of its request, and holds nothing of the prompt. Each round stores
only the replies that are new in it.
"""

import zlib
from collections.abc import Collection

import msgspec

from batchgen.state.output import Output

RecordReplies = dict[str, str]  # each reply as JSON, by the key of its request
TaskReplies = dict[int, bytes]  # each record's replies, packed, by its position in the task


def packed(replies: RecordReplies) -> bytes:
    return zlib.compress(msgspec.json.encode(replies), level=1)


def unpacked(data: bytes) -> RecordReplies:
    return msgspec.json.decode(zlib.decompress(data), type=RecordReplies)


def store(output: Output, task: str, round_: int, replies: TaskReplies) -> None:
    """Call this before the part is published, since the journal, which has them, is then swept.

    Like the part, it is created once, so both are most likely the same replica's.
    """
    url = f"{output.replies}/{task}.r{round_:06}.msgpack"
    # Some stores trim a final \r, so the data ends in a zero.
    output.storage.create(url, msgspec.msgpack.encode((replies, 0)))


def load(output: Output, task: str, before_round: int, positions: Collection[int]) -> TaskReplies:
    """Returns those records' replies from the earlier rounds. Of two, the later one is kept."""
    merged: TaskReplies = {}
    first_unwanted = f"{output.replies}/{task}.r{before_round:06}"
    for entry in output.storage.files(output.replies, f"{task}.r"):
        data = output.storage.read(entry.url) if entry.url < first_unwanted else None
        if data is None:
            continue
        stored, _ = msgspec.msgpack.decode(data, type=tuple[TaskReplies, int])
        for position in stored.keys() & positions:
            replies = stored[position]
            if position in merged:
                replies = packed(unpacked(merged[position]) | unpacked(replies))
            merged[position] = replies
    return merged
