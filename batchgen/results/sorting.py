"""Sorts any number of rows in bounded memory, by merging sorted runs from a temporary file.

DuckDB is not used for this, because with large rows it runs out of memory within the same bounds.
"""

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.state import tables

MEMORY_BYTES = 64 << 20
# A merge holds a part of one block from each of its runs.
MAX_RUNS = 128
_BLOCK_BYTES = 512 << 10


class _Block(NamedTuple):
    """Says where some sorted rows are in the temporary file. A run is a list of blocks."""

    first_key: int
    offset: int
    length: int


def sorted_by(batches: Iterable[pa.Table], column: str) -> Iterator[pa.Table]:
    """`column` holds distinct integers. Rows that fit in memory touch no disk."""
    with tempfile.TemporaryFile(prefix="batchgen-") as file:
        runs: list[list[_Block]] = []
        for rows, is_last in _filling_memory(batches):
            rows = rows.sort_by(column)
            if is_last and not runs:
                yield rows
                return
            runs.append(_write_run(file, [rows], column))
            del rows  # before the next ones are gathered
        while len(runs) > MAX_RUNS:
            merged = _merge(file, runs[:MAX_RUNS], column)
            runs = runs[MAX_RUNS:]
            runs.append(_write_run(file, merged, column))
        yield from _merge(file, runs, column)


def in_slices(rows: pa.Table, max_bytes: int) -> Iterator[pa.Table]:
    """Cuts rows into slices of up to `max_bytes`, or of one row, however uneven their sizes are."""
    if not rows.num_rows:
        return
    if rows.num_rows == 1 or rows.nbytes <= max_bytes:
        yield rows
        return
    # It aims at three quarters of the limit, so that few slices need to be cut again.
    slice_rows = max(1, rows.num_rows * max_bytes * 3 // 4 // rows.nbytes)
    for start in range(0, rows.num_rows, slice_rows):
        yield from in_slices(rows.slice(start, slice_rows), max_bytes)


def _filling_memory(batches: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Yields as many rows at a time as fit in memory, and whether they are the last."""
    buffer: list[pa.Table] = []
    size = 0
    for rows in batches:
        if size >= MEMORY_BYTES:
            yield _drain(buffer), False
            size = 0
        buffer.append(rows)
        size += rows.nbytes
    if buffer:
        yield _drain(buffer), True


def _drain(buffer: list[pa.Table]) -> pa.Table:
    """Empties the buffer into one table, so that its rows are not held twice."""
    rows = pa.concat_tables(buffer).combine_chunks()
    buffer.clear()
    return rows


def _write_run(file: IO[bytes], batches: Iterable[pa.Table], column: str) -> list[_Block]:
    blocks = []
    for batch in batches:
        for rows in in_slices(batch, _BLOCK_BYTES):
            data = tables.to_bytes(rows)
            first_key = rows[column][0].as_py()
            offset = file.seek(0, os.SEEK_END)  # a merge reads the same file in between
            file.write(data)
            blocks.append(_Block(first_key, offset, len(data)))
    return blocks


def _merge(file: IO[bytes], runs: list[list[_Block]], column: str) -> Iterator[pa.Table]:
    """Reads the blocks in the order of their first keys.

    No unread row comes before the next block's first key, so the rows below that are ready.
    """
    buffer: list[pa.Table] = []
    size = 0
    for block in sorted(itertools.chain.from_iterable(runs)):
        if size >= MEMORY_BYTES // 2:
            rows = _drain(buffer)
            is_ready = pc.less(rows[column], block.first_key)
            buffer.append(rows.filter(pc.invert(is_ready)))
            size = 0
            rows = rows.filter(is_ready)
            yield rows.sort_by(column)
        file.seek(block.offset)
        buffer.append(tables.from_bytes(file.read(block.length)))
        size += buffer[-1].nbytes
    if buffer:
        yield _drain(buffer).sort_by(column)
