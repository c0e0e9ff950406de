"""Reads Parquet, and of its columns only those that the job needs."""

import itertools
from collections.abc import Iterator

from batchgen.errors import UnreadableFileError
from batchgen.sources.arrow_values import rows_of
from batchgen.sources.base import OpenFile, Quota, RawRecord, Source, pieces_between
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.state.documents import Cursor, Piece

# A reader decodes all of a row group that comes before its own rows.
_MOST_PIECES_OF_ROW_GROUP = 16
_SHORT_ROW_BYTES = 1024


class Parquet(Source):
    extensions = ("parquet", "pq")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if not file.head:
            return iter(())
        if not file.stream.seekable():
            raise UnreadableFileError("Parquet cannot be read inside an archive. Unpack it")
        if file.piece:
            return itertools.islice(_read(file, start.row), file.piece.end - start.row)
        return _read(file, start.row)

    def split(self, file: OpenFile, count: int) -> list[Piece]:
        """Cuts between row groups, and within one that is larger than a piece should be."""
        if not file.stream.seekable():
            return []
        metadata = ParquetBatches(file.stream).metadata
        wanted, bounds, row = max(1, metadata.num_rows // count), [0], 0
        for index in range(metadata.num_row_groups):
            rows = metadata.row_group(index).num_rows
            if row - bounds[-1] >= wanted:
                bounds.append(row)
            cuts = min(_MOST_PIECES_OF_ROW_GROUP, rows // wanted)
            bounds += [row + rows * n // cuts for n in range(1, cuts)]
            row += rows
        return pieces_between([*bounds, row], "rows")

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return int(ParquetBatches(file.stream).metadata.num_rows)

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Takes rows from the starts of row groups all over the file, or from all of them."""
        if not file.stream.seekable():
            return
        parquet = ParquetBatches(file.stream)
        needed = file.needs.fields_needed(parquet.names, file.file.url)
        groups = [parquet.metadata.row_group(n) for n in range(parquet.metadata.num_row_groups)]
        firsts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        # Each row group costs a request and a page for each column, so few are read.
        chosen = quota.dice.sample(range(len(groups)), min(len(groups), quota.places // 16 + 1))
        rows = max(1, sum(groups[index].num_rows for index in chosen))
        # Arrow passes over short rows far faster than short lines are parsed.
        scan_bytes = quota.scan_bytes * max(1, _SHORT_ROW_BYTES / quota.record_bytes)
        share = min(1, scan_bytes / quota.record_bytes / rows)
        rate = quota.records / (share * rows)
        for index in chosen:
            row = firsts[index]
            for batch in parquet.read(index, needed):
                taken = batch.filter([quota.dice.random() < rate for _ in range(batch.num_rows)])
                for fields in rows_of(taken, parquet.names):
                    yield row / firsts[-1], RawRecord(fields, None, 0, 0)
                if (row := row + batch.num_rows) - firsts[index] >= share * groups[index].num_rows:
                    break


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def _read(file: OpenFile, first_row: int) -> Iterator[RawRecord]:
    parquet, row = ParquetBatches(file.stream), 0
    needed = file.needs.fields_needed(parquet.names, file.file.url)
    for index in range(parquet.metadata.num_row_groups):
        group = parquet.metadata.row_group(index)
        if row + group.num_rows <= first_row:
            row += group.num_rows
            continue
        for batch in parquet.read(index, needed):
            skip = min(batch.num_rows, max(0, first_row - row))
            size = max(batch.nbytes // batch.num_rows, group.total_byte_size // group.num_rows)
            for line, fields in enumerate(
                rows_of(batch.slice(skip), parquet.names), row + skip + 1
            ):
                yield RawRecord(fields, None, line, size)
            row += batch.num_rows
