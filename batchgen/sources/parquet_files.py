"""Reads Parquet, and of its columns only those that the job needs."""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from batchgen.errors import UnreadableFileError
from batchgen.jsontext import JsonObject
from batchgen.sources.arrow_values import refuse_duplicate_fields, rows_of
from batchgen.sources.base import OpenFile, Quota, RawRecord, Source, pieces_between
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.sources.tables import views
from batchgen.sources.tables.columns import Wanted, matched, reshaping, tree_of
from batchgen.state.documents import Cursor, Piece, TableView

# A reader decodes all of a row group that comes before its own rows.
_MAX_PIECES_OF_ROW_GROUP = 16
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
        if not file.stream.seekable() or file.file.deleted:
            return []
        metadata = ParquetBatches(file.stream).metadata
        wanted, bounds, row = max(1, metadata.num_rows // count), [0], 0
        for index in range(metadata.num_row_groups):
            rows = metadata.row_group(index).num_rows
            if row - bounds[-1] >= wanted:
                bounds.append(row)
            cuts = min(_MAX_PIECES_OF_ROW_GROUP, rows // wanted)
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
        columns = _Columns(file, parquet)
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
            for batch in parquet.read(index, columns.stored):
                taken = batch.filter([quota.dice.random() < rate for _ in range(batch.num_rows)])
                for fields in columns.rows(taken):
                    yield row / firsts[-1], RawRecord(fields, None, 0, 0)
                if (row := row + batch.num_rows) - firsts[index] >= share * groups[index].num_rows:
                    break


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


class _Columns:
    """Picks the columns that the job needs, as the file's table names them if it is in one."""

    def __init__(self, file: OpenFile, parquet: ParquetBatches) -> None:
        view = file.file.view or TableView()
        if view.columns is None:
            wanted = {name: Wanted() for name in parquet.names}
            found = {field.name: field for field in parquet.schema}
        else:
            wanted = tree_of(view.columns)
            found = matched(wanted, parquet.schema)
        self._names = list(wanted)
        self._constants = {k: v for k, v in view.constants.items() if k not in found}
        needed = file.needs.fields_needed(self._names, file.file.url)
        self._ours = {found[name].name: name for name in needed if name in found}
        self.stored = list(self._ours)
        refuse_duplicate_fields(field for field in parquet.schema if field.name in self._ours)
        changes = {n: reshaping(wanted[n].inner, found[n].type) for n in self._ours.values()}
        self._changes = {name: change for name, change in changes.items() if change}

    def rows(self, batch: pa.RecordBatch) -> Iterator[JsonObject]:
        batch = batch.rename_columns([self._ours[name] for name in batch.schema.names])
        rows = rows_of(batch, self._names)
        return map(self._completed, rows) if self._constants or self._changes else rows

    def _completed(self, row: JsonObject) -> JsonObject:
        changed = {name: change(row[name]) for name, change in self._changes.items()}
        return row | changed | self._constants


def _read(file: OpenFile, first_row: int) -> Iterator[RawRecord]:
    """`first_row` counts only the rows that a table has not deleted."""
    parquet = ParquetBatches(file.stream)
    columns, live = _Columns(file, parquet), None
    if file.file.deleted:
        live = views.live_rows(file.file.deleted, parquet.metadata.num_rows)
    stored_row = row = 0
    for index in range(parquet.metadata.num_row_groups):
        group = parquet.metadata.row_group(index)
        end = stored_row + group.num_rows
        count = group.num_rows if live is None else int(live[stored_row:end].sum())
        if row + count <= first_row:
            stored_row, row = end, row + count
            continue
        for batch in parquet.read(index, columns.stored):
            size = max(batch.nbytes // batch.num_rows, group.total_byte_size // group.num_rows)
            start, stored_row = stored_row, stored_row + batch.num_rows
            kept = batch if live is None else batch.filter(live[start:stored_row])
            skip = min(kept.num_rows, max(0, first_row - row))
            for line, fields in enumerate(columns.rows(kept.slice(skip)), row + skip + 1):
                yield RawRecord(fields, None, line, size)
            row += kept.num_rows
