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


def repeated_ids(output: Output, rows: int, storage_options: dict[str, Any] | None = None) -> int:
    """The rows made of one record count once. `storage_options` reach a chain's earlier steps.

    It deals the ids' hashes into files, of which one is held at a time.
    """
    if _has_a_row_for_each_record(output):
        batches = _of_rows(output)
    else:
        batches = _of_first_records(output, storage_options or {})
    count = min(_MAX_FILES, rows // _IDS_IN_MEMORY + 1)
    with explaining_full_scratch(), ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        for pairs in batches:
            places = pairs[:, 0] % count
            for place, file in enumerate(files):
                file.write(pairs[places == place].tobytes())
        return sum(map(_repeats_in, files))


def _has_a_row_for_each_record(output: Output) -> bool:
    snapshots = output.read_all(output.snapshots, Snapshot)
    files = (file for snapshot in snapshots for group in snapshot.groups for file in group)
    return not (splits_records(output.require_job()) or any(file.origin for file in files))


def _of_rows(output: Output) -> Iterator[Any]:
    """Yields pairs of an id's hash and a number for its record. It reads only the ids."""
    entries = list(parts.list_parts(output).values())
    seen = 0
    for start in range(0, len(entries), _PARTS_AT_ONCE):
        some = entries[start : start + _PARTS_AT_ONCE]
        hashes = np.concatenate(in_parallel(lambda entry: _hashes(output, entry), some))
        yield np.column_stack([hashes, np.arange(seen, seen + len(hashes))])
        seen += len(hashes)


def _of_first_records(output: Output, storage_options: dict[str, Any]) -> Iterator[Any]:
    job = open_with_earlier(output, storage_options)
    for rows in first_input.in_order(job, ["id", first_input.RECORD]):
        hashes = np.fromiter(map(hash, rows["id"].to_pylist()), np.int64)
        yield np.column_stack([hashes, rows[first_input.RECORD].to_numpy()])


def _hashes(output: Output, entry: Entry) -> Any:
    with parts.explaining_damage(entry.url):
        part = ParquetBatches(open_file(output.storage, entry.url, entry.size, 256 << 10))
        groups = range(part.metadata.num_row_groups)
        batches = (batch for group in groups for batch in part.read(group, ["id"]))
        ids = (id_ for batch in batches for id_ in batch["id"].to_numpy(zero_copy_only=False))
        return np.fromiter(map(hash, ids), np.int64)


def _repeats_in(file: IO[bytes]) -> int:
    file.seek(0)
    pairs = np.frombuffer(file.read(), np.int64).reshape(-1, 2)
    pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
    is_same = pairs[1:] == pairs[:-1]
    has_same_id = is_same[:, 0]
    is_other_record = ~is_same[:, 1]
    return int((has_same_id & is_other_record).sum())
