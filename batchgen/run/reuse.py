"""Carries answers over from rows that are dropped to the same requests at their new places.

Each goes into its new task's journal, as if a replica had just got it, and those that no record
takes are stored for a later sync. The old rows are dropped only after that, so a kill at any
point loses no answer, and no record has two rows.
"""

import hashlib
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterator

import msgspec
import pyarrow.compute as pc

from batchgen.replica.tasks import OpenTask, open_task
from batchgen.results.scratch import scratch_database
from batchgen.run.past_answers import PastAnswer, TaskAnswers, records_of, replaced_files
from batchgen.sources import media
from batchgen.spec.job import InputSpec
from batchgen.state import dropped_answers, dropping
from batchgen.state.documents import TaskRef
from batchgen.state.dropped_answers import KeyedAnswer
from batchgen.state.journal import Journal, Notes
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

# The id that a record with none is given. It changes with the record's place.
_MADE_UP_ID = re.compile(r"(/|\w+://).*:\d+", re.S)
_BATCH_BYTES = 16 << 20


def first_unserved(output: Output, ledger: Ledger) -> int | None:
    """Returns the earliest snapshot that has yet to be given its answers, if there is one."""
    if not (wanting := [one.number for one in ledger.snapshots if one.keeps_answers]):
        return None
    served = dropped_answers.current_number(output)
    return next((number for number in wanting if number > served), None)


def carry_over(
    spec: InputSpec, output: Output, ledger: Ledger, first: int, check: Callable[[], None]
) -> tuple[int, list[TaskRef]]:
    """Needs all tasks made. Returns how many answers it kept, and the tasks that need no engine."""
    old_tasks = [task for task in (ledger.stale | ledger.pending).values() if task.snapshot < first]
    new_tasks = [task for task in ledger.pending.values() if task.snapshot >= first]
    count = 0
    complete = []
    with scratch_database() as database:
        index = _AnswerIndex(database, spec, follows_job=bool(ledger.origins))
        for batch in dropped_answers.read(output):
            check()
            index.add(batch)
        for task in old_tasks:
            check()
            index.add(index.keyed(_dropped_since(first, output, ledger, task)))
        index.seal()
        for task in new_tasks:
            check()
            kept, lacking = _fill_journal(index, output, ledger, task)
            count += kept
            if not lacking:
                complete.append(task)
        check()
        dropped_answers.write(output, len(ledger.snapshots), index.left_over())
    check()
    dropped_answers.make_current(output, len(ledger.snapshots))
    return count, complete


def publish_whole(output: Output, ledger: Ledger, ref: TaskRef) -> None:
    if isinstance(task := open_task(output, ref, ledger.scope), OpenTask):
        task.start()
        if not task.left:
            task.publish()


class _AnswerIndex:
    """Finds answers by their record. Each is given once, so equal requests keep separate draws."""

    def __init__(self, database: sqlite3.Connection, spec: InputSpec, *, follows_job: bool) -> None:
        self._database = database
        self._spec = spec
        # After `clean` there is no request to compare. Equal fields make equal ones, if all are
        # kept and nothing else goes into a request.
        needs_more = spec.splits_records or spec.media_paths or follows_job
        self._goes_by_fields = spec.keep is None and not needs_more
        database.execute("CREATE TABLE answers (key, is_current, answer)")

    def keyed(self, answers: list[PastAnswer]) -> list[KeyedAnswer]:
        """Leaves out those of which it cannot be told what was asked."""
        found = []
        for one in answers:
            if one.body and not self._has_unknown_files(one.body, one):
                found.append(KeyedAnswer(_key(one.id, one.kind, one.body), one.result, one.files))
            elif not one.body and self._goes_by_fields:
                found.append(KeyedAnswer(_key(one.id, "", one.fields.encode()), one.result, {}))
        return found

    def add(self, answers: list[KeyedAnswer]) -> None:
        replaced = replaced_files(self._spec, (answer.files for answer in answers))
        rows = (
            (answer.key, replaced.isdisjoint(answer.files.items()), pickle.dumps(answer))
            for answer in answers
        )
        self._database.executemany("INSERT INTO answers VALUES (?, ?, ?)", rows)

    def seal(self) -> None:
        self._database.execute("CREATE INDEX by_key ON answers (key)")

    def take(self, id_: str, kind: str, body: bytes, fields: str) -> KeyedAnswer | None:
        answer = self._take(_key(id_, kind, body))
        if answer is None and self._goes_by_fields:
            return self._take(_key(id_, "", fields.encode()))
        return answer

    def left_over(self) -> Iterator[list[KeyedAnswer]]:
        batch: list[KeyedAnswer] = []
        size = 0
        for (data,) in self._database.execute("SELECT answer FROM answers"):
            batch.append(pickle.loads(data))
            size += len(data)
            if size > _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _has_unknown_files(self, body: bytes, answer: PastAnswer) -> bool:
        if answer.files or not self._spec.media_paths:
            return False
        return media.has_references(msgspec.json.decode(body))

    def _take(self, key: bytes) -> KeyedAnswer | None:
        query = "SELECT rowid, answer FROM answers WHERE key = ? AND is_current LIMIT 1"
        if (found := self._database.execute(query, (key,)).fetchone()) is None:
            return None
        self._database.execute("DELETE FROM answers WHERE rowid = ?", found[:1])
        answer: KeyedAnswer = pickle.loads(found[1])
        return answer


def _dropped_since(first: int, output: Output, ledger: Ledger, task: TaskRef) -> list[PastAnswer]:
    """A killed run may have left rows whose answers an earlier sync has carried over already."""
    past = TaskAnswers(output, ledger, task)
    was_kept = dropping.kept(past.rows, ledger.scope_before(first), task.snapshot)
    is_kept = dropping.kept(past.rows, ledger.scope, task.snapshot)
    return list(past.ok_among(pc.and_not(was_kept, is_kept)).values())


def _fill_journal(
    index: _AnswerIndex, output: Output, ledger: Ledger, task: TaskRef
) -> tuple[int, int]:
    """Returns how many of the task's requests got an answer, and how many did not."""
    records = records_of(output, task)
    stays = dropping.kept(records, ledger.scope, task.snapshot).to_pylist()
    columns = (records[name].to_pylist() for name in ("id", "kind", "body", "input"))
    answers = {}
    lacking = 0
    for at, (id_, kind, body, fields) in enumerate(zip(*columns, strict=True)):
        if not (body and stays[at]):
            continue
        if answer := index.take(id_, kind, body, fields):
            answers[at] = answer
        else:
            lacking += 1
    if answers:
        results = {at: answer.result for at, answer in answers.items()}
        files = {at: answer.files for at, answer in answers.items() if answer.files}
        Journal(output, task.name, 0).append(results, Notes(), files=files)
    return len(answers), lacking


def _key(id_: str, kind: str, content: bytes) -> bytes:
    own = "" if _MADE_UP_ID.fullmatch(id_) else id_
    return hashlib.blake2b(f"{len(own)}:{own}{kind}:".encode() + content, digest_size=16).digest()
