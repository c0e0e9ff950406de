"""Scores jobs' answers against a kept field that holds the right ones."""

import hashlib
import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import chance, first_input
from batchgen.results.ancestry import StoredJob
from batchgen.results.comparing import load_named, piece_of, record_of
from batchgen.results.losses import LOST, lost_rows
from batchgen.results.matching import comparable
from batchgen.results.scratch import scratch_database
from batchgen.results.status import read_status
from batchgen.results.summary import Tokens
from batchgen.sources.names import lookup, normal
from batchgen.sources.result_fields import fields_of

OTHER = "(other)"
NOT_OK = "(not ok)"
_COLUMNS = ["id", "status", "error_code", "text", "texts", "input"]
_MAX_MISTAKES = 5
_MAX_LABELS = 100
_MAX_NAMES = 200
_SHOWN_CHARS = 300


class _Part(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Label(_Part):
    label: str
    records: int
    precision: float | None
    """None if it was never the answer."""
    recall: float


class Mistake(_Part):
    id: str
    gold: str
    answer: str
    input: str


class Difference(_Part):
    """Holds a job against the best one, on the records that both have."""

    shared: int
    only_best_right: int
    only_this_right: int
    p_value: float
    within_chance: bool


class JobScore(_Part):
    job: str
    output: str
    model: str
    records: int = 0
    """Those that have a right answer to go by, and that every job was given."""
    right: int = 0
    accuracy: float = 0
    low: float = 0
    high: float = 0
    """With `low`, a 95% interval."""
    not_ok: int = 0
    lost: int = 0
    """Of `not_ok`, those that an earlier step of its chain did not pass on."""
    not_shared: int = 0
    """Labelled records that are left out, because another job was not given them."""
    unlabelled: int = 0
    tokens: Tokens
    gpu_hours: float
    cost: float | None
    against_best: Difference | None = None
    labels: list[Label] = []
    confusion: dict[str, dict[str, int]] | None = None
    """Counts by the right label, and then by the answer."""
    mistakes: list[Mistake] = []


class Scores(_Part):
    gold: list[JobScore]
    """In the order in which the jobs were given."""
    warnings: list[str] = []


class _Judged(NamedTuple):
    """Holds one labelled row, in the columns of a job's table."""

    record: bytes
    is_piece: bool  # an item or a chunk of its record
    is_lost: bool
    written: str  # the right answer, as the input has it
    gold: str
    said: str | None  # None if the row is not ok
    mistake: str | None  # as JSON


def score_jobs(jobs: Sequence[StoredJob], gold: str, answer: str | None) -> Scores:
    """Scores all the jobs on the same records: those that every one of them was given."""
    scores = Scores(gold=[])
    tables = [f"job{number}" for number in range(len(jobs))]
    with scratch_database() as database:
        for table, job in zip(tables, jobs, strict=True):
            summary = read_status(job.output)
            about = summary.model_dump(include={"output", "model", "tokens", "gpu_hours", "cost"})
            score = JobScore(job=summary.name, **about)
            scores.gold.append(score)
            load_named(database, table, _Judged._fields, _judged(job, score, gold, answer))
            database.execute(f"CREATE INDEX {table}_records ON {table} (record, is_piece)")
            if summary.state in ("running", "interrupted"):
                scores.warnings.append(
                    f"{score.output} is not finished. Only its rows so far count."
                )
        _keep_shared(database, tables)
        for table, score in zip(tables, scores.gold, strict=True):
            _count(database, table, score)
            if score.not_shared:
                scores.warnings.append(
                    f"{score.not_shared:,} records of {score.output} are not scored, because "
                    "another job was not given them, or has another right answer for them."
                )
        best = max(range(len(jobs)), key=lambda number: scores.gold[number].accuracy)
        for number, score in enumerate(scores.gold):
            if number != best:
                score.against_best = _difference(database, tables[best], tables[number])
    return scores


def _judged(
    job: StoredJob, score: JobScore, gold: str, answer: str | None
) -> Iterator[tuple[object, ...]]:
    """Yields each labelled row's name and `_Judged`, and then those that a chain lost."""
    kept: dict[str, None] = {}
    given: dict[str, None] = {}
    has_labels = False
    has_ok_rows = False
    has_answer = False
    own = (row for rows in first_input.in_order(job, _COLUMNS) for row in rows.to_pylist())
    for row in itertools.chain(own, lost_rows(job)):
        fields = fields_of(row)
        _note_names(kept, fields["input"])
        right = _field(fields["input"], gold, "input.")
        if not _text(right):
            score.unlabelled += 1
            continue
        said: Any = row["text"]
        if answer:
            found = fields["answer"] if isinstance(fields["answer"], dict) else {}
            _note_names(given, found)
            said = _field(found, answer, "answer.")
        has_labels = True
        has_answer |= said is not None
        is_ok = row["status"] == Status.OK
        has_ok_rows |= is_ok
        right_key = comparable(right)
        said_key = comparable(said) if is_ok else None
        mistake = None
        if said_key != right_key:
            shown = _text(said) if is_ok else f"({row['status']}: {row['error_code']})"
            wrong = _mistake(row["id"], _text(right), shown, fields["input"], gold)
            mistake = wrong.model_dump_json()
        # Two data sets may use the same ids, so the right answer is part of a record's name.
        record = [record_of(row), right_key]
        piece = piece_of(row)
        judged = _Judged(
            record=_digest(record),
            is_piece=bool(piece),
            is_lost=row["status"] == LOST,
            written=_text(right)[:_SHOWN_CHARS],
            gold=right_key,
            said=said_key,
            mistake=mistake,
        )
        yield _digest([record, piece]), *judged
    url = job.output.url
    if not has_labels:
        raise UsageError(
            f"No row of {url} has a value in the field `{gold}`.{suggest(gold, kept)}\n"
            f"Its kept fields are: {', '.join(kept) or 'none'}. input.keep must not leave it out."
        )
    if answer and has_ok_rows and not has_answer:
        raise UsageError(
            f"No answer in {url} is JSON with the field `{answer}`.{suggest(answer, given)}"
        )


def _note_names(names: dict[str, None], fields: JsonObject) -> None:
    room = max(0, _MAX_NAMES - len(names))
    names.update(dict.fromkeys(itertools.islice(fields, room)))


def _keep_shared(database: sqlite3.Connection, tables: list[str]) -> None:
    """Makes a table `NAME_shared` for each job, with its rows that all the others were given.

    A whole record, such as one that was lost before it was split, stands for all its pieces.
    """
    for table in tables:
        conditions = [
            f"(EXISTS (SELECT 1 FROM {other} WHERE name = mine.name AND nth = mine.nth) "
            f"OR EXISTS (SELECT 1 FROM {other} "
            "WHERE record = mine.record AND is_piece = 1 - mine.is_piece))"
            for other in tables
            if other != table
        ]
        database.execute(
            f"CREATE TABLE {table}_shared AS SELECT gold, written, said, is_lost, rowid AS place "
            f"FROM {table} AS mine WHERE {' AND '.join(conditions) or 'TRUE'} ORDER BY rowid"
        )


def _field(fields: JsonObject, name: str, home: str) -> Any:
    """Finds it whatever its case, and also after the name of its `home`, as a template has it."""
    for way in (name, name.removeprefix(home)):
        if (value := lookup(fields, way)) is not None:
            return value
    return next((value for key, value in fields.items() if normal(key) == normal(name)), None)


def _text(value: Any) -> str:
    return "" if value is None else jsontext.as_text(value).strip()


def _digest(value: object) -> bytes:
    return hashlib.blake2b(jsontext.encode(value), digest_size=16).digest()


def _mistake(id_: str, right: str, said: str, kept: JsonObject, gold: str) -> Mistake:
    hidden = {normal(gold), "id", "custom_id", "input"}
    texts = {name: _text(value) for name, value in kept.items() if normal(name) not in hidden}
    longest = sorted(texts, key=lambda name: -len(texts[name]))[:3]
    shown = " | ".join(f"{name}: {texts[name][:_SHOWN_CHARS]}" for name in longest if texts[name])
    return Mistake(id=id_, gold=right[:_SHOWN_CHARS], answer=said[:_SHOWN_CHARS], input=shown)


def _count(database: sqlite3.Connection, table: str, score: JobScore) -> None:
    (labelled,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
    score.records, score.right, score.not_ok, score.lost = database.execute(
        f"SELECT count(*), sum(gold IS said), sum(said IS NULL), sum(is_lost) FROM {table}_shared"
    ).fetchone()
    if not score.records:
        raise UsageError(
            "The jobs have no labelled record in common, so they cannot be ranked.\n"
            "Records match by id and right answer, and those with no id only if they share a "
            "file. Run the jobs on the same records, or score each one alone."
        )
    score.not_shared = labelled - score.records
    score.accuracy = score.right / score.records
    score.low, score.high = chance.interval(score.right, score.records)
    mistakes = database.execute(
        f"SELECT mistake FROM {table}_shared JOIN {table} ON {table}.rowid = place "
        f"WHERE mistake IS NOT NULL ORDER BY place LIMIT {_MAX_MISTAKES}"
    )
    score.mistakes = [Mistake.model_validate_json(mistake) for (mistake,) in mistakes]
    _count_labels(database, f"{table}_shared", score)


def _count_labels(database: sqlite3.Connection, table: str, score: JobScore) -> None:
    spelt = f"SELECT gold, min(written) FROM {table} GROUP BY gold LIMIT {_MAX_LABELS + 1}"
    if len(names := dict(database.execute(spelt))) > _MAX_LABELS:
        return
    pairs = Counter[tuple[str, str]]()
    for gold, said, count in database.execute(
        f"SELECT gold, said, count(*) FROM {table} GROUP BY 1, 2"
    ):
        pairs[names[gold], NOT_OK if said is None else names.get(said, OTHER)] += count
    labels, answers = list(names.values()), {said for _, said in pairs}
    columns = [*labels, *(one for one in (OTHER, NOT_OK) if one in answers)]
    score.confusion = {gold: {said: pairs[gold, said] for said in columns} for gold in labels}
    for label, row in score.confusion.items():
        chosen, records = sum(pairs[gold, label] for gold in labels), sum(row.values())
        precision = row[label] / chosen if chosen else None
        score.labels.append(
            Label(label=label, records=records, precision=precision, recall=row[label] / records)
        )


def _difference(database: sqlite3.Connection, best: str, other: str) -> Difference:
    ours, theirs = (f"({table}.gold IS {table}.said)" for table in (best, other))
    shared, only_best, only_this = database.execute(
        f"SELECT count(*), total({ours} > {theirs}), total({ours} < {theirs}) "
        f"FROM {best} JOIN {other} USING (name, nth)"
    ).fetchone()
    p_value = chance.p_value(int(only_best), int(only_this))
    return Difference(
        shared=shared,
        only_best_right=only_best,
        only_this_right=only_this,
        p_value=p_value,
        within_chance=p_value >= chance.LEVEL,
    )
