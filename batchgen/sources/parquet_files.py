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
from batchgen.sources.tables.columns import TableColumn, column_tree, match_fields, reshaper
from batchgen.state.documents import Cursor, Piece, TableView

# A reader decodes all of a row group that comes before its own rows.
_MAX_PIECES_OF_ROW_GROUP = 16
_SHORT_ROW_BYTES = 1024
# A row group costs a request and a page for each column, so a sample reads few of them.
_PLACES_PER_ROW_GROUP = 16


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
        piece_rows = max(1, metadata.num_rows // count)
        bounds = [0]
        row = 0
        for index in range(metadata.num_row_groups):
            group_rows = metadata.row_group(index).num_rows
            if row - bounds[-1] >= piece_rows:
                bounds.append(row)
            pieces = min(_MAX_PIECES_OF_ROW_GROUP, group_rows // piece_rows)
            bounds += [row + group_rows * n // pieces for n in range(1, pieces)]
            row += group_rows
        return pieces_between([*bounds, row], "rows")

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return int(ParquetBatches(file.stream).metadata.num_rows)

    def sample(self, file: OpenFile, quota: Quota) -> Iterator[tuple[float, RawRecord]]:
        """Picks a few row groups, and takes rows from as much of each as the quota lets it scan."""
        if not file.stream.seekable():
            return
        parquet = ParquetBatches(file.stream)
        columns = _Columns(file, parquet)
        metadata = parquet.metadata
        group_rows = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        file_rows = sum(group_rows)
        first_rows = list(itertools.accumulate(group_rows, initial=0))
        group_count = min(len(group_rows), quota.places // _PLACES_PER_ROW_GROUP + 1)
        chosen = quota.dice.sample(range(len(group_rows)), group_count)
        chosen_rows = max(1, sum(group_rows[index] for index in chosen))
        # Arrow passes over short rows far faster than short lines are parsed.
        scan_bytes = quota.scan_bytes * max(1, _SHORT_ROW_BYTES / quota.record_bytes)
        scanned_share = min(1, scan_bytes / quota.record_bytes / chosen_rows)
        rate = quota.records / (scanned_share * chosen_rows)
        for index in chosen:
            scanned_rows = 0
            for batch in parquet.read(index, columns.stored_names):
                position = (first_rows[index] + scanned_rows) / file_rows
                is_taken = [quota.dice.random() < rate for _ in range(batch.num_rows)]
                for fields in columns.rows(batch.filter(is_taken)):
                    yield position, RawRecord(fields, None, line=0, size=0)
                scanned_rows += batch.num_rows
                if scanned_rows >= scanned_share * group_rows[index]:
                    break


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


class _Columns:
    """Picks the columns that the job needs. In a table's file, they get the table's names."""

    def __init__(self, file: OpenFile, parquet: ParquetBatches) -> None:
        view = file.file.view or TableView()
        if view.columns is None:
            columns = {name: TableColumn() for name in parquet.names}
            fields = {field.name: field for field in parquet.schema}
        else:
            columns = column_tree(view.columns)
            fields = match_fields(columns, parquet.schema)
        self._names = list(columns)
        self._constants = {
            name: value for name, value in view.constants.items() if name not in fields
        }

        needed = file.needs.fields_needed(self._names, file.file.url)
        # From the file's name for each column that is read, to the table's.
        self._table_names = {fields[name].name: name for name in needed if name in fields}
        self.stored_names = list(self._table_names)
        refuse_duplicate_fields(
            field for field in parquet.schema if field.name in self._table_names
        )

        self._reshapers = {}
        for name in self._table_names.values():
            if reshape := reshaper(columns[name].inner, fields[name].type):
                self._reshapers[name] = reshape

    def rows(self, batch: pa.RecordBatch) -> Iterator[JsonObject]:
        batch = batch.rename_columns([self._table_names[name] for name in batch.schema.names])
        rows = rows_of(batch, self._names)
        if self._constants or self._reshapers:
            return map(self._as_in_table, rows)
        return rows

    def _as_in_table(self, row: JsonObject) -> JsonObject:
        reshaped = {name: reshape(row[name]) for name, reshape in self._reshapers.items()}
        return row | reshaped | self._constants


def _read(file: OpenFile, first_row: int) -> Iterator[RawRecord]:
    """`first_row` counts only live rows, which are those that a table has not deleted."""
    parquet = ParquetBatches(file.stream)
    columns = _Columns(file, parquet)
    is_live = None
    if file.file.deleted:
        is_live = views.live_rows(file.file.deleted, parquet.metadata.num_rows)
    stored_row = 0
    live_row = 0
    for index in range(parquet.metadata.num_row_groups):
        group = parquet.metadata.row_group(index)
        group_end = stored_row + group.num_rows
        live_count = group.num_rows
        if is_live is not None:
            live_count = int(is_live[stored_row:group_end].sum())
        if live_row + live_count <= first_row:
            stored_row = group_end
            live_row += live_count
            continue
        for batch in parquet.read(index, columns.stored_names):
            size = max(batch.nbytes // batch.num_rows, group.total_byte_size // group.num_rows)
            batch_end = stored_row + batch.num_rows
            if is_live is not None:
                batch = batch.filter(is_live[stored_row:batch_end])
            skipped = min(batch.num_rows, max(0, first_row - live_row))
            rows = columns.rows(batch.slice(skipped))
            for line, fields in enumerate(rows, live_row + skipped + 1):
                yield RawRecord(fields, None, line, size)
            stored_row = batch_end
            live_row += batch.num_rows
