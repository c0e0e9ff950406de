"""Finds repeated ids among any number of records, on disk."""

import sqlite3
from collections.abc import Iterable

from batchgen.checks.plan_report import EXAMPLES, Spot


class IdIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, removed on closing
        self._db.execute("create table ids (id text, file integer, line integer)")

    def add(self, ids: Iterable[tuple[str, int, int]]) -> None:
        """Takes each id with its file's number and its line."""
        self._db.executemany("insert into ids values (?, ?, ?)", ids)

    def duplicates(self, sources: list[str]) -> tuple[int, list[Spot]]:
        """Returns how many records repeat an earlier one's id, and the first few."""
        db = self._db
        db.execute("create index by_id on ids (id, file, line)")
        (count,) = db.execute("select count(*) - count(distinct id) from ids").fetchone()
        examples = []
        repeated = db.execute(
            "select id from ids group by id having count(*) > 1 limit ?", [EXAMPLES]
        )
        for (id_,) in repeated.fetchall():
            places = "select file, line from ids where id = ? order by file, line limit 2"
            (first_file, first_line), (file, line) = db.execute(places, [id_])
            examples.append(
                Spot(sources[file], line, id_, f"first at {sources[first_file]}:{first_line}")
            )
        db.close()
        return count, examples
