"""Finds the records that a chain was given, and that never reached one of its later steps."""

import hashlib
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

LOST = "lost"  # the status of the rows that stand for them
_COLUMNS = ["id", "status", "error_code", "finish_reason", "completion_tokens"]
_KNOWN_BEFORE_THE_ANSWER = {"id", "input"}


def lost_rows(job: StoredJob) -> Iterator[JsonObject]:
    """Yields a row for each, with the id and the `input` that it would have had in this job."""
    if not job.ledger.origins:
        return
    seen = set()
    for row in _lost_before(job, _positions_read(job)):
        key = (row[reading.PART], row[reading.POSITION])
        if key not in seen:  # it may have been missed on two ways
            seen.add(key)
            yield row | {"status": LOST, "text": None, "texts": None}


def _positions_read(job: StoredJob) -> dict[str, list[np.ndarray]]:
    """Returns, for each part, the positions of which some step of the chain has made a row."""
    positions = defaultdict(list)
    steps = {step.output.url: step for step in job.with_earlier() if step.earlier}
    for step in steps.values():
        stride = step.stride
        for rows in reading.in_any_order(step.output, step.ledger, ["source", "row"]):
            for group in rows.group_by("source").aggregate([("row", "list")]).to_pylist():
                positions[group["source"]].append(np.unique(np.array(group["row_list"]) // stride))
    return positions


def _lost_before(job: StoredJob, read: dict[str, list[np.ndarray]]) -> Iterator[JsonObject]:
    _require_earlier_parts(job)
    selection = _Selection(job)
    for earlier in job.earlier:
        for row in _lost_before(earlier, read):
            if selection.would_take(row):
                yield _carried(row)
        for row in _not_passed_on(job, earlier, read, selection.takes_all):
            if selection.would_take(row):
                yield _carried(row)


def _not_passed_on(
    job: StoredJob, earlier: StoredJob, read: dict[str, list[np.ndarray]], takes_all: bool
) -> Iterator[JsonObject]:
    """A whole answer that was not read is lost only if the job did not pass it over by choice."""
    urls = job.parts_read_of(earlier)
    columns = [*_COLUMNS, "input", "source", reading.PART, reading.POSITION]
    for name, batches in reading.by_part(earlier.output, earlier.ledger, columns):
        if (url := earlier.output.part_url(name)) not in urls:
            continue
        taken = np.concatenate(read.get(url) or [np.zeros(0, np.int64)])
        for rows in batches:
            rows = rows.filter(pa.array(~np.isin(rows[reading.POSITION].to_numpy(), taken)))
            cuts = parts.is_truncated(rows).to_pylist()
            for row, is_cut in zip(rows.to_pylist(), cuts, strict=True):
                if row["status"] != Status.OK:
                    yield row
                elif is_cut:
                    yield row | {"error_code": "cut short"}
                elif takes_all:
                    yield row | {"error_code": "no row was made of it"}


def _carried(row: JsonObject) -> JsonObject:
    kept = {"id": row["id"], "input": jsontext.parse(row["input"])}
    return row | {"input": jsontext.dumps(kept)}


def _require_earlier_parts(job: StoredJob) -> None:
    readable = {url for earlier in job.earlier for url in job.parts_read_of(earlier)}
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
        settings = job.state.settings
        where = settings.get("input.where")
        sample = settings.get("input.sample")
        self.takes_all = not (where or sample) and job.ledger.is_finished()
        self._fraction = 1.0
        if sample:
            drawn = (snapshot.sample_fraction for snapshot in reversed(job.ledger.snapshots))
            self._fraction = sample.get("fraction") or next(filter(None, drawn), 1.0)
        self._where: Condition | None = None
        # A variable's value is not stored, and a lost record has no answer to be judged by.
        if where and "${" not in where:
            condition = Condition(where)
            if condition.fields <= _KNOWN_BEFORE_THE_ANSWER and not condition.sees_any_field:
                self._where = condition

    def would_take(self, row: JsonObject) -> bool:
        """A sample takes its share of the lost records, by a lot that their ids decide."""
        lot = int.from_bytes(hashlib.blake2b(row["id"].encode(), digest_size=6).digest()) / 2**48
        if lot >= self._fraction:
            return False
        if self._where:
            with suppress(InvalidRecord):
                return self._where.holds(fields_of(row | {"text": None, "texts": None}))
        return True
