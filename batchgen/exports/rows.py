"""Picks the rows of an export: those that a condition holds for, and the best of each group."""

import bisect
import hashlib
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.exports.columns import Columns
from batchgen.exports.times import parse_time
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Status
from batchgen.render.condition import Condition
from batchgen.results import first_input
from batchgen.results.ancestry import StoredJob, splits_records
from batchgen.results.scratch import scratch_database
from batchgen.sources.names import lookup
from batchgen.state import parts


@dataclass(frozen=True)
class RowChoice:
    """Holds the options `--where`, `--best` and `--per`."""

    where: str | None = None
    best: str | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        if self.per and not self.best:
            raise UsageError("--per needs --best FIELD, which says what to keep of each group.")


class _Candidate(NamedTuple):
    """Holds a row that `--best` may choose."""

    group_key: bytes
    value: float
    source: str
    row: int


class RowChooser:
    """Applies a RowChoice. Call `find_best` once, and then `filter` for each batch."""

    def __init__(
        self,
        choice: RowChoice,
        columns: Columns,
        job: StoredJob,
        accepts: Callable[[JsonObject], bool] | None = None,
    ) -> None:
        """`accepts` is asked once about each row that `--where` leaves, before any is ranked."""
        self._accepts = accepts
        self._columns = columns
        self._job = job
        self._best = choice.best
        self._per = choice.per or "id"
        # The pieces of two records are two groups, even if those records share an id.
        has_pieces = any(splits_records(step.state) for step in job.with_earlier())
        self._is_per_record = has_pieces and not choice.per
        self._best_rows: dict[str, array[int]] = {}  # each `source`, and its rows in rising order
        self._where = Condition(choice.where, "--where") if choice.where else None
        if self._where:
            for path in sorted(self._where.paths):
                columns.require_field("--where", path)
        if self._best:
            columns.require_field("--best", self._best.split("."))
            columns.require_field("--per", self._per.split("."))

    @property
    def merges_equal_ids(self) -> bool:
        return bool(self._best) and self._per == "id" and not self._is_per_record

    def find_best(self, prepare: Callable[[pa.Table], pa.Table]) -> None:
        """Reads all the rows once, if `--best` needs that. Each batch goes through `prepare`."""
        if not self._best:
            return
        names = list(self._columns.stored_names)
        if self._is_per_record:
            names.append(first_input.RECORD)
        batches = map(prepare, first_input.in_order(self._job, names))
        for source, row in _best_of_each_group(self._candidates(batches, self._best)):
            self._best_rows.setdefault(source, array("q")).append(row)

    def filter(self, rows: pa.Table) -> pa.Table:
        if self._best:
            mask = [self._is_best(source, row) for source, row in parts.keys_of(rows)]
        elif self._where or self._accepts:
            mask = [self._passes(fields) for fields in self._columns.fields(rows)]
        else:
            return rows
        return rows.filter(pa.array(mask, pa.bool_()))

    def _is_best(self, source: str, row: int) -> bool:
        best_rows = self._best_rows.get(source, ())
        index = bisect.bisect_left(best_rows, row)
        return index < len(best_rows) and best_rows[index] == row

    def _passes(self, fields: JsonObject) -> bool:
        try:
            if self._where and not self._where.holds(fields):
                return False
        except InvalidRecord as error:
            raise UsageError(
                f"{error}\nIts id is {fields['id'][:100]}. Nothing was written."
            ) from None
        return self._accepts is None or self._accepts(fields)

    def _candidates(self, batches: Iterable[pa.Table], best: str) -> Iterator[_Candidate]:
        for rows in batches:
            for fields in self._columns.fields(rows):
                if fields["status"] != Status.OK:
                    continue
                group = lookup(fields, self._per)
                if group is None or not self._passes(fields):
                    continue
                value = _ranking_value(fields, best)
                if value is not None:
                    group_key = self._group_key(group, fields)
                    yield _Candidate(group_key, value, fields["source"], fields["row"])

    def _group_key(self, group: object, fields: JsonObject) -> bytes:
        name = jsontext.as_text(group)
        if self._is_per_record:
            name = f"{fields[first_input.RECORD]}:{name}"
        return hashlib.blake2b(name.encode(), digest_size=16).digest()


def _best_of_each_group(candidates: Iterable[_Candidate]) -> Iterator[tuple[str, int]]:
    """Yields the `source` and `row` of each, with rows rising. Of equals, the first wins."""
    with scratch_database() as database:
        database.execute(
            "CREATE TABLE best (group_key PRIMARY KEY, value, source, row) WITHOUT ROWID"
        )
        database.executemany(
            "INSERT INTO best VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET value = excluded.value, source = excluded.source, row = excluded.row "
            "WHERE excluded.value > value",
            candidates,
        )
        yield from database.execute("SELECT source, row FROM best ORDER BY row")


def _ranking_value(fields: JsonObject, name: str) -> float | None:
    """Returns the field as a number, or None if the row has no value to be ranked by.

    A label such as "4" counts as its number, and a later time is higher.
    """
    value = lookup(fields, name)
    if value is None:
        return None
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, str) and not value.strip():
        return None
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        return None if math.isnan(number) else number
    with suppress(ValueError):
        return parse_time(jsontext.as_text(value)).timestamp()
    raise UsageError(
        f"--best needs numbers or times, and `{name}` is "
        f"`{jsontext.as_text(value)[:60]}` for the id {fields['id'][:100]}. "
        "Nothing was written."
    )
