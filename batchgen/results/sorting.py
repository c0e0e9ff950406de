"""Sorts any number of rows in bounded memory, by merging sorted runs from a temporary file.

DuckDB runs out of memory within the same bounds, on large rows.
"""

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
    first: int
    offset: int
    length: int


def sorted_by(batches: Iterable[pa.Table], column: str) -> Iterator[pa.Table]:
    """`column` holds distinct integers. Rows that fit in memory touch no disk."""
    with tempfile.TemporaryFile(prefix="batchgen-") as file:
        runs: list[list[_Block]] = []
        for rows, is_last in _gathered(batches):
            rows = rows.sort_by(column)
            if is_last and not runs:
                yield rows
                return
            runs.append(_write(file, [rows], column))
            del rows
        while len(runs) > MAX_RUNS:
            some, runs = runs[:MAX_RUNS], runs[MAX_RUNS:]
            runs.append(_write(file, _merged(file, some, column), column))
        yield from _merged(file, runs, column)


def in_slices(rows: pa.Table, size: int) -> Iterator[pa.Table]:
    """Cuts rows into slices of about `size` bytes, however unevenly the bytes are spread."""
    if rows.num_rows == 1 or (rows.num_rows and rows.nbytes <= size):
        yield rows
    elif rows.num_rows:
        step = max(1, rows.num_rows * size * 3 // 4 // rows.nbytes)
        for start in range(0, rows.num_rows, step):
            yield from in_slices(rows.slice(start, step), size)


def _gathered(batches: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Yields as many rows at a time as fit in memory, and whether they are the last."""
    held: list[pa.Table] = []
    size = 0
    for rows in batches:
        if size >= MEMORY_BYTES:
            yield _drained(held), False
            size = 0
        held.append(rows)
        size += rows.nbytes
    if held:
        yield _drained(held), True


def _drained(held: list[pa.Table]) -> pa.Table:
    rows = pa.concat_tables(held).combine_chunks()
    held.clear()
    return rows


def _write(file: IO[bytes], run: Iterable[pa.Table], column: str) -> list[_Block]:
    blocks = []
    for rows in run:
        for block in in_slices(rows, _BLOCK_BYTES):
            data = tables.to_bytes(block)
            blocks.append(_Block(block[column][0].as_py(), file.seek(0, 2), len(data)))
            file.write(data)
    return blocks


def _merged(file: IO[bytes], runs: list[list[_Block]], column: str) -> Iterator[pa.Table]:
    """Reads blocks in the order of their first rows. All rows before the next one's are final."""
    held: list[pa.Table] = []
    size = 0
    for block in sorted(block for run in runs for block in run):
        if size >= MEMORY_BYTES // 2:
            rows = _drained(held)
            is_final = pc.less(rows[column], block.first)
            held, size = [rows.filter(pc.invert(is_final))], 0
            rows = rows.filter(is_final)
            yield rows.sort_by(column)
        file.seek(block.offset)
        held.append(tables.from_bytes(file.read(block.length)))
        size += held[-1].nbytes
    if held:
        yield _drained(held).sort_by(column)
