"""Pairs the rows that different jobs made of the same record, in a scratch database."""

import hashlib
import sqlite3
from collections.abc import Iterable, Sequence

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.render.cells import ITEM_AND_CHUNK_FIELDS
from batchgen.sources.names import normal
from batchgen.state.output import GIVEN_TABLE


def load_table(
    database: sqlite3.Connection,
    table: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
) -> None:
    """Stores one job's rows. Each is given as its key, and then a value for each column.

    Two such tables join on `row_key` and `nth`, which numbers the rows that share a key. So those
    pair up in the order in which they were given.
    """
    database.executescript(
        f"CREATE TABLE {table} (row_key, nth, {', '.join(columns)});"
        f"CREATE UNIQUE INDEX {table}_key ON {table} (row_key, nth)"
    )
    nth = f"(SELECT coalesce(max(nth), 0) + 1 FROM {table} WHERE row_key = ?1)"
    values = ", ".join(f"?{number}" for number, _ in enumerate(columns, start=2))
    database.executemany(f"INSERT INTO {table} VALUES (?1, {nth}, {values})", rows)


def key_of(value: object) -> bytes:
    """Returns a short digest of any JSON value."""
    return hashlib.blake2b(jsontext.encode(value), digest_size=16).digest()


def record_identity(row: JsonObject) -> object:
    """Returns what the row's record is known by in any job, which is usually its id."""
    file_url, _, number = row["id"].rpartition(":")
    if not file_url.endswith(f"/{GIVEN_TABLE}"):
        return row["id"]
    # An id made for a record of `submit(data=...)` names its own job's copy of the table. So such
    # a record is known by its number in the table, and by the fields that it had there.
    kept = jsontext.parse(row["input"])
    while isinstance(kept.get("input"), dict):
        kept = kept["input"]
    names = sorted(kept.keys() - ITEM_AND_CHUNK_FIELDS, key=normal)
    return [number, [kept[name] for name in names]]


def piece_numbers(row: JsonObject) -> list[list[int | None]]:
    """Returns the row's item and chunk numbers, from each step that split records."""
    if "_index" not in row["input"]:  # which spares most rows the parsing
        return []
    kept = jsontext.parse(row["input"])
    numbers = []
    while isinstance(kept, dict):
        if "item_index" in kept or "chunk_index" in kept:
            numbers.append([kept.get("item_index"), kept.get("chunk_index")])
        kept = kept.get("input")
    return numbers
