"""Finds repeated ids and requests among any number of records, on disk."""

import sqlite3
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from batchgen.planning.report import MAX_EXAMPLES, Spot, place_text


class Repeats(NamedTuple):
    """Counts the ids and the requests that repeat an earlier one."""

    ids: int
    id_examples: list[Spot]
    requests: int


class RecordIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, removed on closing
        folder = tempfile.gettempdir().replace("'", "''")  # SQLite would prefer /var/tmp
        self._db.execute(f"pragma temp_store_directory = '{folder}'")
        self._db.execute("create table ids (id text, file integer, line integer)")
        self._db.execute("create table requests (hash integer)")

    def add(self, ids: Iterable[tuple[str, int, int]], requests: Iterable[int]) -> None:
        """Takes each id with its file's number and its line, and the requests' hashes."""
        self._db.executemany("insert into requests values (?)", zip(requests))  # as 1-tuples
        self._db.executemany("insert into ids values (?, ?, ?)", ids)

    def repeats(self, sources: list[str]) -> Repeats:
        """Closes the index. `sources` are the files' URLs, by their numbers."""
        db = self._db
        db.execute("create index by_id on ids (id, file, line)")
        (ids,) = db.execute("select count(*) - count(distinct id) from ids").fetchone()
        query = "select id from ids group by id having count(*) > 1 limit ?"
        repeated = db.execute(query, [MAX_EXAMPLES]).fetchall()
        examples = [self._second_use(id_, sources) for (id_,) in repeated]
        db.execute("create index by_hash on requests (hash)")
        (requests,) = db.execute("select count(*) - count(distinct hash) from requests").fetchone()
        db.close()
        return Repeats(ids, examples, requests)

    def _second_use(self, id_: str, sources: list[str]) -> Spot:
        query = "select file, line from ids where id = ? order by file, line limit 2"
        (first_file, first_line), (file, line) = self._db.execute(query, [id_])
        first_place = place_text(sources[first_file], first_line)
        return Spot(sources[file], line, id_, f"first at {first_place}")
