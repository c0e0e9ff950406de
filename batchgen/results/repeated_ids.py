"""Counts the input records that repeat another's id, in bounded memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from batchgen.results import first_input
from batchgen.results.ancestry import open_with_earlier, splits_records
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.state import parts
from batchgen.state.documents import Snapshot
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.space import explaining_full_scratch

_IDS_IN_MEMORY = 1 << 20
_MAX_FILES = 256
_PARTS_AT_ONCE = 8
_READ_BUFFER_BYTES = 256 << 10

# Ids are handled as NumPy arrays of pairs, which have these two columns.
_ID_HASH = 0
_RECORD_NUMBER = 1


def repeated_ids(output: Output, rows: int, storage_options: dict[str, Any] | None = None) -> int:
    """Counts the records whose id another has too, less the first of each.

    The rows made of one record count once. A chain's earlier steps are opened with
    `storage_options`. The ids are partitioned by their hashes into temporary files, and only one of
    those is in memory at a time.
    """
    if _has_a_row_for_each_record(output):
        batches = _pairs_of_rows(output)
    else:
        batches = _pairs_of_first_input(output, storage_options or {})
    file_count = min(_MAX_FILES, rows // _IDS_IN_MEMORY + 1)
    with explaining_full_scratch(), ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(file_count)]
        for pairs in batches:
            file_numbers = pairs[:, _ID_HASH] % file_count
            for number, file in enumerate(files):
                file.write(pairs[file_numbers == number].tobytes())
        return sum(map(_repeats_in, files))


def _has_a_row_for_each_record(output: Output) -> bool:
    snapshots = output.read_all(output.snapshots, Snapshot)
    if splits_records(output.require_job()):
        return False
    for snapshot in snapshots:
        for group in snapshot.groups:
            if any(file.origin for file in group):  # an earlier job may have split them
                return False
    return True


def _pairs_of_rows(output: Output) -> Iterator[Any]:
    """Gives each row a record number of its own, so it needs to read only the ids."""
    entries = list(parts.list_parts(output).values())
    rows_seen = 0
    for start in range(0, len(entries), _PARTS_AT_ONCE):
        batch = entries[start : start + _PARTS_AT_ONCE]
        hashes = np.concatenate(in_parallel(lambda entry: _id_hashes(output, entry), batch))
        record_numbers = np.arange(rows_seen, rows_seen + len(hashes))
        yield np.column_stack([hashes, record_numbers])
        rows_seen += len(hashes)


def _pairs_of_first_input(output: Output, storage_options: dict[str, Any]) -> Iterator[Any]:
    """Gives the same record number to the rows that come from one record of the first input."""
    job = open_with_earlier(output, storage_options)
    for rows in first_input.in_order(job, ["id", first_input.RECORD]):
        hashes = np.fromiter(map(hash, rows["id"].to_pylist()), np.int64)
        yield np.column_stack([hashes, rows[first_input.RECORD].to_numpy()])


def _id_hashes(output: Output, entry: Entry) -> Any:
    with parts.explaining_damage(entry.url):
        part = ParquetBatches(open_file(output.storage, entry.url, entry.size, _READ_BUFFER_BYTES))
        return np.fromiter(map(hash, _ids_in(part)), np.int64)


def _ids_in(part: ParquetBatches) -> Iterator[str]:
    for group in range(part.metadata.num_row_groups):
        for batch in part.read(group, ["id"]):
            yield from batch["id"].to_numpy(zero_copy_only=False)


def _repeats_in(file: IO[bytes]) -> int:
    """Sorts the pairs, and counts the neighbours that have one id and two records."""
    file.seek(0)
    pairs = np.frombuffer(file.read(), np.int64).reshape(-1, 2)
    pairs = pairs[np.lexsort((pairs[:, _RECORD_NUMBER], pairs[:, _ID_HASH]))]
    equals_previous = pairs[1:] == pairs[:-1]
    has_same_id = equals_previous[:, _ID_HASH]
    is_other_record = ~equals_previous[:, _RECORD_NUMBER]
    return int((has_same_id & is_other_record).sum())
