"""Follows a job's rows back to the records of its chain's first input, and to their order."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen import jsontext
from batchgen.render.cells import ITEM_AND_CHUNK_FIELDS
from batchgen.results import reading
from batchgen.results.ancestry import StoredJob, splits_records
from batchgen.results.reading import PART, POSITION, map_urls

# This column may be asked for. It has one number for all the rows that come from the same record.
RECORD = "the record"
_UNKNOWN_RECORD = 0
# Each setting that splits a record, and the field in which it numbers the pieces.
_PIECE_FIELDS = {"input.each": "item_index", "input.chunk": "chunk_index"}
_NO_SLOT = -1
_SLOTS_AT_ONCE = 1 << 20


def in_order(
    job: StoredJob, columns: list[str], *, with_requests: bool = False
) -> Iterator[pa.Table]:
    """Yields the job's rows in batches, in the order of its chain's first input.

    If an earlier job is gone, the rows that were made of its results are in its parts' order.
    """
    with_records = RECORD in columns
    needed = [*columns, "source", "row"]
    if with_records and splits_records(job.state):
        needed += ["id", "input"]
    to_read = [name for name in dict.fromkeys(needed) if name != RECORD]
    earlier_rows = _EarlierRows(job, with_records)
    file_records = _FileRecords(job)
    sort_keys_of = earlier_rows.sort_keys_of if job.earlier else None
    batches = reading.in_input_order(
        job.output, job.ledger, to_read, with_requests=with_requests, sort_keys_of=sort_keys_of
    )
    for rows in batches:
        if with_records:
            records = file_records.records_of(rows)
            earlier_rows.fill_in_records(rows, records)
            rows = rows.append_column(RECORD, pa.array(records))
        yield rows


class _EarlierRows:
    """Knows the rank and the record of each row of the jobs that one job read.

    A row's rank is its place in its own job's input order, from 1. Ranks and records are in two
    arrays on disk, in which each earlier part has a run of slots, one for each of its positions.
    """

    def __init__(self, job: StoredJob, with_records: bool) -> None:
        self._stride = job.stride
        self._first_slots: dict[str, int] = {}  # by the part's URL
        job_of_part: dict[str, StoredJob] = {}
        slot_count = 0
        for earlier in job.earlier:
            for url, name in job.parts_read_from(earlier).items():
                self._first_slots[url] = slot_count
                job_of_part[url] = earlier
                slot_count += earlier.original_row_count(name)
        self._ranks = _zeros_on_disk(slot_count)
        self._records = _zeros_on_disk(slot_count if with_records else 0)
        for earlier in job.earlier:
            self._fill_slots(earlier, with_records)
        self._first_keys = self._assign_keys(reading.sources_in_order(job.ledger), job_of_part)

    def sort_keys_of(self, rows: pa.Table) -> pa.Array:
        """Sorts a row by the rank of the earlier row that it was made of, and then by its piece.

        A row that has no slot, such as one from a plain file, is sorted by its `row`.
        """
        offsets = rows["row"].to_numpy().copy()
        has_slot, slots = self._slots_of(rows["source"], offsets // self._stride)
        ranks = self._ranks[slots]
        # A row that the earlier job has dropped since has no rank, and comes after the others.
        ranks_after_all = len(self._ranks) + 1 + slots
        ranks = np.where(ranks > 0, ranks, ranks_after_all)
        piece_numbers = offsets[has_slot] % self._stride
        offsets[has_slot] = ranks * self._stride + piece_numbers
        first_keys = map_urls(rows["source"], lambda url: self._first_keys[url])
        return pa.array(first_keys + offsets)

    def fill_in_records(self, rows: pa.Table, records: Any) -> None:
        """Gives each row that was made of an earlier row the record of that one."""
        positions = rows["row"].to_numpy() // self._stride
        has_slot, slots = self._slots_of(rows["source"], positions)
        records[has_slot] = self._records[slots]

    def _fill_slots(self, earlier: StoredJob, with_records: bool) -> None:
        columns = [PART, POSITION]
        if with_records:
            columns.append(RECORD)
        next_rank = 1
        for rows in in_order(earlier, columns):
            has_slot, slots = self._slots_of(rows[PART], rows[POSITION].to_numpy())
            self._ranks[slots] = np.arange(next_rank, next_rank + len(slots))
            next_rank += len(slots)
            if with_records:
                self._records[slots] = rows[RECORD].to_numpy()[has_slot]

    def _slots_of(self, part_urls: pa.ChunkedArray, positions: Any) -> tuple[Any, Any]:
        """Returns a mask of the rows that have a slot, and the slots of those rows."""
        first_slots = map_urls(part_urls, lambda url: self._first_slots.get(url, _NO_SLOT))
        has_slot = first_slots != _NO_SLOT
        slots = first_slots + positions
        return has_slot, slots[has_slot]

    def _assign_keys(self, sources: list[str], job_of_part: dict[str, StoredJob]) -> dict[str, int]:
        """Gives each source a range of sort keys, and returns where each range starts.

        All the parts of one job share a range, since their rows interleave.
        """
        max_rank = 2 * len(self._ranks)  # with the ranks that dropped rows are given
        keys_for_a_job = (max_rank + 1) * self._stride
        starts: dict[StoredJob | str, int] = {}  # by the earlier job, or else by the file's URL
        first_keys = {}
        end = 0
        for url in sources:
            owner = job_of_part.get(url, url)
            if owner not in starts:
                starts[owner] = end
                end += keys_for_a_job if url in job_of_part else reading.MAX_ROWS_IN_FILE
            first_keys[url] = starts[owner]
        return first_keys


class _FileRecords:
    """Numbers the records that a job read from plain files. It must see the rows in input order."""

    def __init__(self, job: StoredJob) -> None:
        self._origins = job.ledger.origins
        self._has_pieces = splits_records(job.state)
        settings = job.state.settings
        self._piece_fields = [field for key, field in _PIECE_FIELDS.items() if key in settings]
        # These describe the latest row.
        self._record = _UNKNOWN_RECORD
        self._shared_values: object = None
        self._piece_numbers: list[Any] = []

    def records_of(self, rows: pa.Table) -> Any:
        needed = ["source", "row"]
        if self._has_pieces:
            needed += ["id", "input"]
        return np.fromiter(map(self._record_of, rows.select(needed).to_pylist()), np.int64)

    def _record_of(self, row: dict[str, Any]) -> int:
        if row["source"] in self._origins:  # `_EarlierRows` knows it, if the earlier job is there
            return _UNKNOWN_RECORD
        if not self._has_pieces or self._begins_record(row):
            self._record = hash((row["source"], row["row"]))
        return self._record

    def _begins_record(self, row: dict[str, Any]) -> bool:
        """A record's pieces follow each other, count up, and share all their other fields."""
        kept = jsontext.parse(row["input"])
        other_fields = {
            name: value for name, value in kept.items() if name not in ITEM_AND_CHUNK_FIELDS
        }
        shared_values = (row["source"], row["id"], other_fields)
        numbers = [kept.get(field) for field in self._piece_fields]
        # `input.keep` may have left the numbers out.
        has_numbers = all(isinstance(number, int) for number in numbers)
        counts_anew = has_numbers and numbers <= self._piece_numbers
        begins_record = shared_values != self._shared_values or counts_anew
        self._shared_values = shared_values
        if has_numbers:
            self._piece_numbers = numbers
        else:
            self._piece_numbers = []
        return begins_record


def _zeros_on_disk(count: int) -> Any:
    """Returns an array that is mapped to a temporary file.

    The zeros are really written. With a sparse file, a full disk would kill the process.
    """
    if not count:
        return np.zeros(0, np.int64)
    with tempfile.TemporaryFile(prefix="batchgen-") as file:
        for start in range(0, count, _SLOTS_AT_ONCE):
            file.write(np.zeros(min(_SLOTS_AT_ONCE, count - start), np.int64).tobytes())
        file.flush()
        return np.memmap(file, np.int64, "r+", shape=(count,))
