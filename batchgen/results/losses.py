"""Finds the records that a chain was given, and that never reached one of its later steps."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Status
from batchgen.render.condition import Condition
from batchgen.results import reading
from batchgen.results.ancestry import StoredJob, output_of_part
from batchgen.sources.result_fields import fields_of
from batchgen.state import parts

LOST = "lost"  # the status of a row that stands for a lost record
_COLUMNS = [
    "id",
    "status",
    "error_code",
    "finish_reason",
    "completion_tokens",
    "input",
    "source",
    reading.PART,
    reading.POSITION,
]
_FIELDS_KNOWN_WITHOUT_ANSWER = {"id", "input"}

# For the URL of each part, the positions of its rows that a later step has made a row of.
_PositionsRead = dict[str, list[np.ndarray]]


def lost_rows(job: StoredJob) -> Iterator[JsonObject]:
    """Yields a row for each lost record, with the id and `input` that it would have in this job."""
    if not job.ledger.origins:
        return
    seen = set()
    for row in _lost_before(job, _positions_read(job)):
        key = (row[reading.PART], row[reading.POSITION])
        if key not in seen:  # two branches of the chain may both have lost it
            seen.add(key)
            yield row | {"status": LOST, "text": None, "texts": None}


def _positions_read(job: StoredJob) -> _PositionsRead:
    positions: _PositionsRead = defaultdict(list)
    later_steps = {step.output.url: step for step in job.with_earlier() if step.earlier}
    for step in later_steps.values():
        stride = step.stride
        for rows in reading.in_any_order(step.output, step.ledger, ["source", "row"]):
            rows_by_source = rows.group_by("source").aggregate([("row", "list")])
            for group in rows_by_source.to_pylist():
                in_part = np.array(group["row_list"]) // stride
                positions[group["source"]].append(np.unique(in_part))
    return positions


def _lost_before(job: StoredJob, positions_read: _PositionsRead) -> Iterator[JsonObject]:
    """Yields the rows that stopped at any step before this job, and that it would have taken."""
    _require_earlier_parts(job)
    selection = _Selection(job)
    for earlier in job.earlier:
        lost_further_back = _lost_before(earlier, positions_read)
        lost_here = _not_passed_on(job, earlier, positions_read, selection.takes_all)
        for row in itertools.chain(lost_further_back, lost_here):
            if selection.would_take(row):
                yield _as_next_step_keeps(row)


def _not_passed_on(
    job: StoredJob, earlier: StoredJob, positions_read: _PositionsRead, takes_all: bool
) -> Iterator[JsonObject]:
    """Yields the earlier job's rows that were lost on their way to this job.

    A whole answer that no step read is lost only if the job `takes_all`. Otherwise the job may have
    passed it over by choice.
    """
    for rows in _unread_rows(job, earlier, positions_read):
        truncated = parts.is_truncated(rows).to_pylist()
        for row, is_truncated in zip(rows.to_pylist(), truncated, strict=True):
            if row["status"] != Status.OK:
                yield row
            elif is_truncated:
                yield row | {"error_code": "cut short"}
            elif takes_all:
                yield row | {"error_code": "no row was made of it"}


def _unread_rows(
    job: StoredJob, earlier: StoredJob, positions_read: _PositionsRead
) -> Iterator[pa.Table]:
    """Yields the rows that no step has read, from the earlier job's parts that this job follows."""
    followed = job.parts_read_from(earlier)
    for name, batches in reading.by_part(earlier.output, earlier.ledger, _COLUMNS):
        url = earlier.output.part_url(name)
        if url not in followed:
            continue
        positions = np.zeros(0, np.int64)
        if url in positions_read:
            positions = np.concatenate(positions_read[url])
        for rows in batches:
            was_read = np.isin(rows[reading.POSITION].to_numpy(), positions)
            yield rows.filter(pa.array(~was_read))


def _as_next_step_keeps(row: JsonObject) -> JsonObject:
    """Nests the row's kept fields under `input`, as the next step would have."""
    kept = {"id": row["id"], "input": jsontext.parse(row["input"])}
    return row | {"input": jsontext.dumps(kept)}


def _require_earlier_parts(job: StoredJob) -> None:
    """Lost records are found in the earlier job's parts, so those that lost any must be there."""
    readable: set[str] = set()
    for earlier in job.earlier:
        readable.update(job.parts_read_from(earlier))
    for url, origin in job.ledger.origins.items():
        if url not in readable and (origin.not_ok or origin.left_out):
            raise UsageError(
                f"{job.output.url} cannot be scored. Some records were lost in the step before "
                f"it, and {output_of_part(url)} cannot be read as it was then.\n"
                "Restore that folder, or submit the chain again with --sync-input."
            )


class _Selection:
    """Tells whether a step's `input.where` and `input.sample` would have taken a lost record."""

    def __init__(self, job: StoredJob) -> None:
        where = job.state.settings.get("input.where")
        sample = job.state.settings.get("input.sample")
        self.takes_all = not (where or sample) and job.ledger.is_finished()
        self._fraction = _sampled_fraction(job, sample)
        self._where = _condition_for_lost_records(where)

    def would_take(self, row: JsonObject) -> bool:
        # A sample takes its share of the lost records, and their ids decide which.
        if _hash_from_0_to_1(row["id"]) >= self._fraction:
            return False
        if self._where:
            with suppress(InvalidRecord):
                return self._where.holds(fields_of(row | {"text": None, "texts": None}))
        return True


def _sampled_fraction(job: StoredJob, sample: JsonObject | None) -> float:
    if not sample:
        return 1.0
    if sample.get("fraction"):
        return float(sample["fraction"])
    # A sample by count was turned into a fraction when its snapshot was made.
    for snapshot in reversed(job.ledger.snapshots):
        if snapshot.sample_fraction:
            return snapshot.sample_fraction
    return 1.0


def _condition_for_lost_records(where: str | None) -> Condition | None:
    """Returns `input.where`, if a record that has no answer can be judged by it."""
    if not where:
        return None
    if "${" in where:  # a variable's value is not stored
        return None
    condition = Condition(where)
    if condition.fields <= _FIELDS_KNOWN_WITHOUT_ANSWER and not condition.sees_any_field:
        return condition
    return None


def _hash_from_0_to_1(text: str) -> float:
    digest = hashlib.blake2b(text.encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
