"""Stores the answers whose rows were dropped, so that a record which comes back costs nothing.

Each sync writes the whole set again, under the number of its snapshot. It then writes a mark under
`reuses/`, which makes that set the current one.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import pyarrow as pa

from batchgen.records import Result
from batchgen.state import tables, upgrade
from batchgen.state.media_versions import Files
from batchgen.state.output import Output


class KeyedAnswer(NamedTuple):
    key: bytes  # a digest of the record's id and request
    result: Result
    files: Files
    replies: bytes = b""  # a program's, packed


def current_number(output: Output) -> int:
    """Returns the number of the snapshot whose set is the current one, or 0 if there is none."""
    marks = output.storage.children(output.reuses)
    return max((int(mark) for mark in marks if mark.isdigit()), default=0)


def exist(output: Output) -> bool:
    return bool(output.storage.children(output.dropped))


def read(output: Output) -> Iterator[list[KeyedAnswer]]:
    prefix = _prefix(current_number(output))
    for entry in output.storage.files(output.dropped, prefix):
        if data := output.storage.read(entry.url):
            yield _decode(tables.from_bytes(data))


def write(output: Output, snapshot: int, batches: Iterable[list[KeyedAnswer]]) -> None:
    output.clear(output.dropped, _prefix(snapshot))  # a killed run may have left some
    for number, answers in enumerate(batches):
        url = f"{output.dropped}/{_prefix(snapshot)}{number:05}.arrow"
        output.storage.put(url, tables.to_bytes(_encode(answers)))


def make_current(output: Output, snapshot: int) -> None:
    """Writes the snapshot's mark, and removes the sets of earlier snapshots."""
    output.storage.put(f"{output.reuses}/{snapshot:06}", b"")
    current = f"{output.dropped}/{_prefix(snapshot)}"
    for entry in output.storage.files(output.dropped):
        if entry.url < current:
            output.storage.delete(entry.url)


def _prefix(snapshot: int) -> str:
    return f"{snapshot:06}-"


def _encode(answers: list[KeyedAnswer]) -> pa.Table:
    keys = pa.array([answer.key for answer in answers], pa.binary())
    files = pa.array([msgspec.json.encode(answer.files) for answer in answers], pa.binary())
    table = tables.results_table([answer.result for answer in answers])
    replies = pa.array([answer.replies for answer in answers], pa.binary())
    table = table.append_column("key", keys)
    return table.append_column("files", files).append_column("replies", replies)


def _decode(table: pa.Table) -> list[KeyedAnswer]:
    files = [msgspec.json.decode(data, type=Files) for data in table["files"].to_pylist()]
    keys = table["key"].to_pylist()
    results = tables.results_of(table)
    replies = upgrade.dropped_replies(table)
    return list(map(KeyedAnswer, keys, results, files, replies))
