"""Picks the rows of an export: those that a condition holds for, and the best of each group."""

import bisect
import hashlib
import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.exports.columns import Columns
from batchgen.exports.moments import parse_time
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Status
from batchgen.render.condition import Condition
from batchgen.results import first_input
from batchgen.results.ancestry import StoredJob, splits_records
from batchgen.results.scratch import scratch_database
from batchgen.sources.names import lookup
from batchgen.state import parts


@dataclass(frozen=True)
class Choice:
    where: str | None = None
    best: str | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        if self.per and not self.best:
            raise UsageError("--per needs --best FIELD, which says what to keep of each group.")


class Chooser:
    """Is given the rows in batches, and returns those of each that are chosen."""

    def __init__(
        self,
        choice: Choice,
        columns: Columns,
        job: StoredJob,
        admits: Callable[[JsonObject], bool] | None = None,
    ) -> None:
        """`admits` is asked once about each row that the condition leaves, before any is ranked."""
        self._admits = admits
        self._columns = columns
        self._job = job
        self._best = choice.best
        self._per = choice.per or "id"
        # The pieces of two records are two groups, even if those records share an id.
        has_pieces = any(splits_records(one.state) for one in job.with_earlier())
        self._is_per_record = has_pieces and not choice.per
        self._where = Condition(choice.where, "--where") if choice.where else None
        self._winners: dict[str, array[int]] = {}  # the rows of each source
        for path in sorted(self._where.paths) if self._where else ():
            require_field(columns, "--where", path)
        if self._best:
            require_field(columns, "--best", tuple(self._best.split(".")))
            require_field(columns, "--per", tuple(self._per.split(".")))

    @property
    def merges_equal_ids(self) -> bool:
        return bool(self._best) and self._per == "id" and not self._is_per_record

    def rank(self, prepared: Callable[[pa.Table], pa.Table]) -> None:
        """Reads all the rows once, if `--best` needs that. `prepared` sees each batch first."""
        if not self._best:
            return
        names = list(self._columns.stored)
        if self._is_per_record:
            names.append(first_input.RECORD)
        batches = first_input.in_order(self._job, names)
        for source, row in self._find_winners(map(prepared, batches)):
            self._winners.setdefault(source, array("q")).append(row)

    def __call__(self, rows: pa.Table) -> pa.Table:
        if self._best:
            chosen = itertools.starmap(self._has_won, parts.keys_of(rows))
            return rows.filter(pa.array(chosen, pa.bool_()))
        if self._where is None and self._admits is None:
            return rows
        return rows.filter(pa.array(map(self._holds, self._columns.fields(rows)), pa.bool_()))

    def _has_won(self, source: str, row: int) -> bool:
        winners = self._winners.get(source, ())
        place = bisect.bisect_left(winners, row)
        return place < len(winners) and winners[place] == row

    def _holds(self, fields: JsonObject) -> bool:
        try:
            holds = self._where is None or self._where.holds(fields)
        except InvalidRecord as error:
            raise UsageError(
                f"{error}\nIts id is {fields['id'][:100]}. Nothing was written."
            ) from None
        return holds and (self._admits is None or self._admits(fields))

    def _find_winners(self, batches: Iterable[pa.Table]) -> Iterator[tuple[str, int]]:
        """Yields the source and row of each, with rows ascending. Of equals, the first wins."""
        rows = itertools.chain.from_iterable(map(self._columns.fields, batches))
        ranked = (
            (self._group_of(fields), value, fields["source"], fields["row"])
            for fields in rows
            if fields["status"] == Status.OK
            and lookup(fields, self._per) is not None
            and self._holds(fields)
            and (value := self._value(fields)) is not None
        )
        with scratch_database() as database:
            database.execute(
                "CREATE TABLE best (name PRIMARY KEY, value, source, row) WITHOUT ROWID"
            )
            database.executemany(
                "INSERT INTO best VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET value = excluded.value, source = excluded.source, row = excluded.row "
                "WHERE excluded.value > value",
                ranked,
            )
            yield from database.execute("SELECT source, row FROM best ORDER BY row")

    def _group_of(self, fields: JsonObject) -> bytes:
        name = jsontext.as_text(lookup(fields, self._per))
        if self._is_per_record:
            name = f"{fields[first_input.RECORD]}:{name}"
        return hashlib.blake2b(name.encode(), digest_size=16).digest()

    def _value(self, fields: JsonObject) -> float | None:
        """A label such as "4" counts as its number, and a later time is higher."""
        if (value := lookup(fields, self._best or "")) is None:
            return None
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, str) and not value.strip():
            return None
        with suppress(TypeError, ValueError, OverflowError):
            return None if math.isnan(number := float(value)) else number
        with suppress(ValueError):
            return parse_time(jsontext.as_text(value)).timestamp()
        raise UsageError(
            f"--best needs numbers or times, and `{self._best}` is "
            f"`{jsontext.as_text(value)[:60]}` for the id {fields['id'][:100]}. "
            "Nothing was written."
        )


def require_field(columns: Columns, option: str, path: tuple[str, ...]) -> None:
    known = columns.field_names
    if ".".join(path) in known:
        return
    *before, name = path[: 2 if path[0] in columns.inner_names else 1]
    there = columns.inner_names[path[0]] if before else known
    if name not in there:
        raise UsageError(
            f"{option} uses `{'.'.join([*before, name])}`, which no row has."
            f"{suggest(name, there)}\nThere are: {', '.join(itertools.islice(there, 60))}."
        )
