"""Carries answers over from rows that are dropped to the same requests at their new places.

Each goes into its new task's journal, as if a replica had just got it. The old rows are dropped
only after that, so a kill at any point loses none, and no record has two rows.
"""

import hashlib
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterator

import pyarrow as pa

from batchgen.records import Result, Status
from batchgen.replica.tasks import OpenTask, open_task
from batchgen.results.scratch import scratch_database
from batchgen.spec.job import Job
from batchgen.state import dropping, parts, tables
from batchgen.state.documents import TaskRef
from batchgen.state.journal import Journal, Notes
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

# The id that a record with none is given. It changes with the record's place.
_MADE_UP_ID = re.compile(r"(/|\w+://).*:\d+", re.S)


def first_unserved(output: Output, ledger: Ledger) -> int | None:
    """Returns the earliest snapshot that has yet to be given its answers, if there is one."""
    if not (wanting := [one.number for one in ledger.snapshots if one.keeps_answers]):
        return None
    served = max(map(int, filter(str.isdigit, output.storage.children(output.reuses))), default=0)
    return next((number for number in wanting if number > served), None)


def carry_over(
    job: Job, output: Output, ledger: Ledger, first: int, check: Callable[[], None]
) -> tuple[int, list[TaskRef]]:
    """Needs all tasks made. Returns how many answers it kept, and the tasks that need no engine."""
    spec, count, whole = job.input, 0, []
    # After `clean` there is no request to compare. Equal fields make equal ones, if all are kept.
    by_fields = spec.keep is None and not (
        spec.splits_records or spec.media_paths or ledger.origins
    )
    with scratch_database() as database:
        database.execute("CREATE TABLE answers (key, result)")
        for task in (t for t in (ledger.stale | ledger.pending).values() if t.snapshot < first):
            check()
            found = _dropped_answers(output, ledger, task, by_fields)
            database.executemany("INSERT INTO answers VALUES (?, ?)", found)
        database.execute("CREATE INDEX by_key ON answers (key)")
        for task in (t for t in ledger.pending.values() if t.snapshot >= first):
            check()
            results, lacking = _matches(database, output, ledger, task, by_fields)
            if results:
                Journal(output, task.name, 0).append(results, Notes())
            count += len(results)
            whole += [task] * (not lacking)
    check()
    output.storage.put(f"{output.reuses}/{len(ledger.snapshots):06}", b"")
    return count, whole


def publish_whole(output: Output, ledger: Ledger, ref: TaskRef) -> None:
    if isinstance(task := open_task(output, ref, ledger.scope), OpenTask):
        task.start()
        if not task.left:
            task.publish()


def _dropped_answers(
    output: Output, ledger: Ledger, task: TaskRef, by_fields: bool
) -> Iterator[tuple[bytes, bytes]]:
    records = _records_of(output, task)
    if task.name in ledger.parts:
        rows = parts.read_rows(output, task.name)
        results = tables.results_of(rows)
    else:
        journalled, _ = Journal(output, task.name, 0).replay()
        rows, results = records.take(pa.array(journalled, pa.int64())), list(journalled.values())
    requests = zip(records["kind"].to_pylist(), records["body"].to_pylist(), strict=True)
    by_place = dict(zip(parts.keys_of(records), requests, strict=True))
    stays = dropping.kept(rows, ledger.scope, task.snapshot).to_pylist()
    about = parts.keys_of(rows), rows["id"].to_pylist(), rows["input"].to_pylist(), stays, results
    for place, id_, fields, is_staying, result in zip(*about, strict=True):
        kind, body = by_place.get(place, ("", None))
        if result.status == Status.OK and not is_staying and (body or by_fields):
            key = _key(id_, kind, body) if body else _key(id_, "", fields.encode())
            yield key, pickle.dumps(result)


def _matches(
    database: sqlite3.Connection, output: Output, ledger: Ledger, task: TaskRef, by_fields: bool
) -> tuple[dict[int, Result], int]:
    """Each answer is given once, so equal requests keep separate draws. Also counts the rest."""
    records, results, lacking = _records_of(output, task), {}, 0
    stays = dropping.kept(records, ledger.scope, task.snapshot).to_pylist()
    columns = (records[name].to_pylist() for name in ("id", "kind", "body", "input"))
    for at, (id_, kind, body, fields) in enumerate(zip(*columns, strict=True)):
        if body and stays[at]:
            result = _take(database, _key(id_, kind, body))
            if not result and by_fields:
                result = _take(database, _key(id_, "", fields.encode()))
            if result:
                results[at] = result
            else:
                lacking += 1
    return results, lacking


def _take(database: sqlite3.Connection, key: bytes) -> Result | None:
    asking = "SELECT rowid, result FROM answers WHERE key = ? LIMIT 1"
    if (found := database.execute(asking, (key,)).fetchone()) is None:
        return None
    database.execute("UPDATE answers SET key = NULL WHERE rowid = ?", found[:1])
    result: Result = pickle.loads(found[1])
    return result


def _records_of(output: Output, task: TaskRef) -> pa.Table:
    data = output.storage.read(output.task_url(task))
    return tables.from_bytes(data) if data else tables.task_table([])


def _key(id_: str, kind: str, content: bytes) -> bytes:
    own = "" if _MADE_UP_ID.fullmatch(id_) else id_
    return hashlib.blake2b(f"{len(own)}:{own}{kind}:".encode() + content, digest_size=16).digest()
