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
from typing import NamedTuple

import msgspec
import pyarrow.compute as pc

from batchgen.replica.tasks import OpenTask, open_task
from batchgen.results.scratch import scratch_database
from batchgen.run.past_answers import PastAnswer, TaskAnswers, records_of, replaced_files
from batchgen.sources import media
from batchgen.spec.job import InputSpec
from batchgen.state import dropped_answers, dropping, replies
from batchgen.state.documents import TaskRef
from batchgen.state.dropped_answers import KeyedAnswer
from batchgen.state.journal import Journal, Notes
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

# The id that a record with none is given. It changes with the record's place.
_MADE_UP_ID = re.compile(r"(/|\w+://).*:\d+", re.S)
_BATCH_BYTES = 16 << 20


class CarriedOver(NamedTuple):
    moved: int  # answers from the rows that are being dropped
    restored: int  # answers from rows that an earlier sync dropped
    complete_tasks: list[TaskRef]  # these have all their answers, and need no engine


def first_awaiting_answers(output: Output, ledger: Ledger) -> int | None:
    """Returns the earliest snapshot that has yet to be given its kept answers, if there is one."""
    numbers = [snapshot.number for snapshot in ledger.snapshots if snapshot.keeps_answers]
    if not numbers:
        return None
    last_done = dropped_answers.current_number(output)
    return next((number for number in numbers if number > last_done), None)


def carry_over(
    spec: InputSpec, output: Output, ledger: Ledger, first: int, check: Callable[[], None]
) -> CarriedOver:
    """Fills the journals of snapshot `first` and the later ones, whose tasks must all be made.

    `check` raises if the run must end.
    """
    old_tasks = [task for task in (ledger.stale | ledger.pending).values() if task.snapshot < first]
    new_tasks = [task for task in ledger.pending.values() if task.snapshot >= first]
    complete_tasks = []
    with scratch_database() as database:
        index = _AnswerIndex(database, spec, follows_job=bool(ledger.origins))
        for batch in dropped_answers.read(output):
            check()
            index.add(batch)
        index.mark_stored()
        for task in old_tasks:
            check()
            index.add(index.keyed(_dropped_since(first, output, ledger, task)))
        index.seal()
        for task in new_tasks:
            check()
            unanswered = _fill_journal(index, output, ledger, task)
            if not unanswered:
                complete_tasks.append(task)
        check()
        dropped_answers.write(output, len(ledger.snapshots), index.left_over())
    check()
    dropped_answers.make_current(output, len(ledger.snapshots))
    return CarriedOver(index.moved, index.restored, complete_tasks)


def publish_complete(output: Output, ledger: Ledger, ref: TaskRef) -> None:
    """Publishes a task whose journal has all its answers."""
    task = open_task(output, ref, ledger.scope)
    if isinstance(task, OpenTask):
        task.start()
        if not task.left:
            task.publish()


class _AnswerIndex:
    """Finds answers by their record. Each is given once, so equal requests keep separate draws."""

    def __init__(self, database: sqlite3.Connection, spec: InputSpec, *, follows_job: bool) -> None:
        self._database = database
        self._spec = spec
        self.moved = 0
        self.restored = 0
        self._last_stored_rowid = 0
        # After `clean` there is no request to compare. But equal fields make equal requests, if
        # all fields are kept and nothing else goes into a request.
        uses_more_than_fields = spec.splits_records or spec.media_paths or follows_job
        self._can_match_fields = spec.keep is None and not uses_more_than_fields
        database.execute("CREATE TABLE answers (key, is_current, answer)")

    def keyed(self, answers: list[PastAnswer]) -> list[KeyedAnswer]:
        """Gives each answer its key. Leaves out an answer whose request cannot be known."""
        keyed = []
        for answer in answers:
            if answer.body:
                if not self._has_unknown_files(answer.body, answer):
                    key = _key(answer.id, answer.kind, answer.body)
                    keyed.append(KeyedAnswer(key, answer.result, answer.files, answer.replies))
            elif self._can_match_fields:
                key = _key(answer.id, "", answer.fields.encode())
                keyed.append(KeyedAnswer(key, answer.result, {}))
        return keyed

    def add(self, answers: list[KeyedAnswer]) -> None:
        """An answer is current unless one of its images or recordings has been replaced."""
        replaced = replaced_files(self._spec, (answer.files for answer in answers))
        rows = (
            (answer.key, replaced.isdisjoint(answer.files.items()), pickle.dumps(answer))
            for answer in answers
        )
        self._database.executemany("INSERT INTO answers VALUES (?, ?, ?)", rows)

    def mark_stored(self) -> None:
        """Says that the answers so far are those that an earlier sync stored."""
        (count,) = self._database.execute("SELECT count(*) FROM answers").fetchone()
        self._last_stored_rowid = count

    def seal(self) -> None:
        self._database.execute("CREATE INDEX by_key ON answers (key)")

    def take(self, id_: str, kind: str, body: bytes, fields: str) -> KeyedAnswer | None:
        answer = self._take(_key(id_, kind, body))
        if answer is None and self._can_match_fields:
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
        row = self._database.execute(query, (key,)).fetchone()
        if row is None:
            return None
        rowid, data = row
        self._database.execute("DELETE FROM answers WHERE rowid = ?", (rowid,))
        if rowid <= self._last_stored_rowid:
            self.restored += 1
        else:
            self.moved += 1
        answer: KeyedAnswer = pickle.loads(data)
        return answer


def _dropped_since(first: int, output: Output, ledger: Ledger, task: TaskRef) -> list[PastAnswer]:
    """Returns the answers of the task's rows that snapshot `first` or a later one has dropped.

    A killed run may have left rows that were dropped earlier. Their answers have been carried over.
    """
    past = TaskAnswers(output, ledger, task)
    was_kept = dropping.kept(past.rows, ledger.scope_before(first), task.snapshot)
    is_kept = dropping.kept(past.rows, ledger.scope, task.snapshot)
    return list(past.ok_among(pc.and_not(was_kept, is_kept)).values())


def _fill_journal(index: _AnswerIndex, output: Output, ledger: Ledger, task: TaskRef) -> int:
    """Returns how many of the task's requests are left with no answer."""
    records = records_of(output, task)
    is_kept = dropping.kept(records, ledger.scope, task.snapshot).to_pylist()
    columns = (records[name].to_pylist() for name in ("id", "kind", "body", "input"))
    results = {}
    calls = {}
    files = {}
    unanswered = 0
    for position, (id_, kind, body, fields) in enumerate(zip(*columns, strict=True)):
        if not (body and is_kept[position]):
            continue
        answer = index.take(id_, kind, body, fields)
        if answer is None:
            unanswered += 1
            continue
        results[position] = answer.result
        if answer.replies:
            calls[position] = replies.unpacked(answer.replies)
        if answer.files:
            files[position] = answer.files
    if results:
        Journal(output, task.name, 0).append(results, Notes(), calls, files)
    return unanswered


def _key(id_: str, kind: str, content: bytes) -> bytes:
    given_id = "" if _MADE_UP_ID.fullmatch(id_) else id_
    header = f"{len(given_id)}:{given_id}{kind}:"
    return hashlib.blake2b(header.encode() + content, digest_size=16).digest()
