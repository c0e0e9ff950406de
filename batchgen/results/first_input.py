"""Follows a job's rows back to the records of its chain's first input, and to their order."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen import jsontext
from batchgen.render.cells import MADE_FIELDS
from batchgen.results import reading
from batchgen.results.ancestry import StoredJob, splits_records
from batchgen.results.reading import PART, POSITION, by_source

# A column that may be asked for. It is equal in the rows that come from one record.
RECORD = "the record"
_UNKNOWN_RECORD = 0
_PIECE_NUMBERS = {"input.each": "item_index", "input.chunk": "chunk_index"}
_NO_SLOT = -1
_SLOTS_AT_ONCE = 1 << 20


def in_order(
    job: StoredJob, columns: list[str], *, with_requests: bool = False
) -> Iterator[pa.Table]:
    """Yields the rows in batches. Those of an earlier job that is gone are in its parts' order."""
    with_records = RECORD in columns
    needed = [*columns, "source", "row"]
    if with_records and splits_records(job.state):
        needed += ["id", "input"]
    stored = [name for name in dict.fromkeys(needed) if name != RECORD]
    earlier = _EarlierRows(job, with_records)
    own = _OwnRecords(job)
    order_of = earlier.order_of if job.earlier else None
    for rows in reading.in_input_order(
        job.output, job.ledger, stored, with_requests=with_requests, order_of=order_of
    ):
        if with_records:
            records = own.records_of(rows)
            earlier.fill_in_records(rows, records)
            rows = rows.append_column(RECORD, pa.array(records))
        yield rows


class _EarlierRows:
    """Has a slot for each row of the jobs that one job read, with its rank and its record."""

    def __init__(self, job: StoredJob, with_records: bool) -> None:
        self._stride = job.stride
        self._first_slots: dict[str, int] = {}  # by the part's URL
        job_of: dict[str, StoredJob] = {}
        slots = 0
        for earlier in job.earlier:
            for url, name in job.parts_read_of(earlier).items():
                self._first_slots[url] = slots
                job_of[url] = earlier
                slots += earlier.positions_in(name)
        self._ranks = _zeros_on_disk(slots)
        self._records = _zeros_on_disk(slots if with_records else 0)
        for earlier in job.earlier:
            self._read(earlier, with_records)
        self._starts = self._share_out(reading.sources_in_order(job.ledger), job_of)

    def order_of(self, rows: pa.Table) -> pa.Array:
        places = rows["row"].to_numpy().copy()
        is_known, slots = self._slots_of(rows, "source", places // self._stride)
        ranks = self._ranks[slots]
        # A row that the earlier job has dropped since has no rank, and comes after the others.
        ranks = np.where(ranks > 0, ranks, len(self._ranks) + 1 + slots)
        places[is_known] = ranks * self._stride + places[is_known] % self._stride
        return pa.array(by_source(rows, self._starts.__getitem__) + places)

    def fill_in_records(self, rows: pa.Table, records: Any) -> None:
        is_known, slots = self._slots_of(rows, "source", rows["row"].to_numpy() // self._stride)
        records[is_known] = self._records[slots]

    def _read(self, earlier: StoredJob, with_records: bool) -> None:
        columns = [PART, POSITION, RECORD] if with_records else [PART, POSITION]
        next_rank = 1
        for rows in in_order(earlier, columns):
            is_known, slots = self._slots_of(rows, PART, rows[POSITION].to_numpy())
            self._ranks[slots] = np.arange(next_rank, next_rank + len(slots))
            next_rank += len(slots)
            if with_records:
                self._records[slots] = rows[RECORD].to_numpy()[is_known]

    def _slots_of(self, rows: pa.Table, column: str, positions: Any) -> tuple[Any, Any]:
        """Returns a flag for each row that has a slot, and those slots. `column` names the part."""
        firsts = by_source(rows, lambda url: self._first_slots.get(url, _NO_SLOT), column)
        is_known = firsts != _NO_SLOT
        return is_known, (firsts + positions)[is_known]

    def _share_out(self, sources: list[str], job_of: dict[str, StoredJob]) -> dict[str, int]:
        """Returns where each source's places start. The parts of one job share a range."""
        places_of_a_job = (2 * len(self._ranks) + 1) * self._stride
        starts: dict[StoredJob | str, int] = {}
        end = 0
        for url in sources:
            if (holder := job_of.get(url, url)) not in starts:
                starts[holder] = end
                end += places_of_a_job if url in job_of else reading.MAX_ROWS_IN_FILE
        return {url: starts[job_of.get(url, url)] for url in sources}


class _OwnRecords:
    """Numbers the records that a job read from files. It must see the rows in input order."""

    def __init__(self, job: StoredJob) -> None:
        self._origins = job.ledger.origins
        self._has_pieces = splits_records(job.state)
        self._record = _UNKNOWN_RECORD
        self._shared: object = None
        self._piece: list[Any] = []
        self._numbers = [name for key, name in _PIECE_NUMBERS.items() if key in job.state.settings]

    def records_of(self, rows: pa.Table) -> Any:
        needed = ["source", "row", "id", "input"] if self._has_pieces else ["source", "row"]
        return np.fromiter(map(self._record_of, rows.select(needed).to_pylist()), np.int64)

    def _record_of(self, row: dict[str, Any]) -> int:
        if row["source"] in self._origins:
            return _UNKNOWN_RECORD
        if not self._has_pieces or self._begins_record(row):
            self._record = hash((row["source"], row["row"]))
        return self._record

    def _begins_record(self, row: dict[str, Any]) -> bool:
        """A record's pieces follow each other, count up, and share all their other fields."""
        kept = jsontext.parse(row["input"])
        others = {name: value for name, value in kept.items() if name not in MADE_FIELDS}
        shared = (row["source"], row["id"], others)
        piece = [kept.get(name) for name in self._numbers]
        # `input.keep` may have left the numbers out.
        has_numbers = all(isinstance(number, int) for number in piece)
        begins = shared != self._shared or (has_numbers and piece <= self._piece)
        self._shared = shared
        self._piece = piece if has_numbers else []
        return begins


def _zeros_on_disk(count: int) -> Any:
    """The file is written out, since a full disk under a sparse one would kill the process."""
    if not count:
        return np.zeros(0, np.int64)
    with tempfile.TemporaryFile(prefix="batchgen-") as file:
        for start in range(0, count, _SLOTS_AT_ONCE):
            file.write(np.zeros(min(_SLOTS_AT_ONCE, count - start), np.int64).tobytes())
        file.flush()
        return np.memmap(file, np.int64, "r+", shape=(count,))
