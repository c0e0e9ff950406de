"""Picks the rows of an export: those that a condition holds for, and the best of each group."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.exports.columns import Columns
from batchgen.exports.moments import parse_time
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Status
from batchgen.render.condition import Condition
from batchgen.results.scratch import scratch_database
from batchgen.sources.names import lookup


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
        self, choice: Choice, columns: Columns, admits: Callable[[JsonObject], bool] | None = None
    ) -> None:
        """`admits` is asked once about each row that the condition leaves, before any is ranked."""
        self._admits = admits
        self._columns, self._best, self._per = columns, choice.best, choice.per or "id"
        self._where = Condition(choice.where, "--where") if choice.where else None
        self._winners: Iterator[int] | None = None
        self._next = self._place = 0
        for path in sorted(self._where.paths) if self._where else ():
            require_field(columns, "--where", path)
        if self._best:
            require_field(columns, "--best", tuple(self._best.split(".")))
            require_field(columns, "--per", tuple(self._per.split(".")))

    def rank(self, batches: Callable[[], Iterable[pa.Table]]) -> None:
        """Reads all the rows once, in the order in which they will be given."""
        if self._best:
            self._winners = self._find_winners(batches())
            self._next = next(self._winners, -1)

    def __call__(self, rows: pa.Table) -> pa.Table:
        if self._winners is None:
            if self._where is None and self._admits is None:
                return rows
            return rows.filter(pa.array(map(self._holds, self._columns.fields(rows)), pa.bool_()))
        start, self._place, taken = self._place, self._place + rows.num_rows, []
        while start <= self._next < self._place:
            taken.append(self._next - start)
            self._next = next(self._winners, -1)
        return rows.take(pa.array(taken, pa.int64()))

    def _holds(self, fields: JsonObject) -> bool:
        try:
            holds = self._where is None or self._where.holds(fields)
        except InvalidRecord as error:
            raise UsageError(
                f"{error}\nIts id is {fields['id'][:100]}. Nothing was written."
            ) from None
        return holds and (self._admits is None or self._admits(fields))

    def _find_winners(self, batches: Iterable[pa.Table]) -> Iterator[int]:
        """Yields their places in order. Of equals, the first wins."""
        rows = itertools.chain.from_iterable(map(self._columns.fields, batches))
        ranked = (
            (_group(lookup(fields, self._per)), value, place)
            for place, fields in enumerate(rows)
            if fields["status"] == Status.OK
            and lookup(fields, self._per) is not None
            and self._holds(fields)
            and (value := self._value(fields)) is not None
        )
        with scratch_database() as database:
            database.executescript(
                "CREATE TABLE best (name PRIMARY KEY, value, place) WITHOUT ROWID;"
                "CREATE TABLE winners (place INTEGER PRIMARY KEY)"
            )
            database.executemany(
                "INSERT INTO best VALUES (?, ?, ?) ON CONFLICT DO UPDATE "
                "SET value = excluded.value, place = excluded.place WHERE excluded.value > value",
                ranked,
            )
            database.execute("INSERT INTO winners SELECT place FROM best")
            yield from (place for (place,) in database.execute("SELECT place FROM winners"))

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


def _group(value: Any) -> bytes:
    return hashlib.blake2b(jsontext.as_text(value).encode(), digest_size=16).digest()
