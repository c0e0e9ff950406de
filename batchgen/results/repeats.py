"""Counts the rows that repeat another's id, in bounded memory."""

import tempfile
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.state import parts
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.space import explaining_full_scratch

_IDS_IN_MEMORY = 1 << 20
_MOST_FILES = 256
_PARTS_AT_ONCE = 8


def repeated_ids(output: Output, rows: int) -> int:
    """Reads only the ids, and deals their hashes into files of which one is held at a time."""
    entries = list(parts.list_parts(output).values())
    count = min(_MOST_FILES, rows // _IDS_IN_MEMORY + 1)
    with explaining_full_scratch(), ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        for start in range(0, len(entries), _PARTS_AT_ONCE):
            some = entries[start : start + _PARTS_AT_ONCE]
            hashes = np.concatenate(in_parallel(lambda entry: _hashes(output, entry), some))
            places = hashes % count
            for place, file in enumerate(files):
                file.write(hashes[places == place].tobytes())
        return sum(map(_repeats_in, files))


def _hashes(output: Output, entry: Entry) -> Any:
    with parts.explaining_damage(entry.url):
        part = ParquetBatches(open_file(output.storage, entry.url, entry.size, 256 << 10))
        groups = range(part.metadata.num_row_groups)
        batches = (batch for group in groups for batch in part.read(group, ["id"]))
        ids = (id_ for batch in batches for id_ in batch["id"].to_numpy(zero_copy_only=False))
        return np.fromiter(map(hash, ids), np.int64)


def _repeats_in(file: IO[bytes]) -> int:
    file.seek(0)
    hashes = np.sort(np.frombuffer(file.read(), np.int64))
    return int((hashes[1:] == hashes[:-1]).sum())
