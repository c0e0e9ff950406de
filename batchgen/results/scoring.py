"""Scores jobs' answers against gold labels: the right answers, which a kept field holds."""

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
from batchgen.results import first_input, pairing, significance
from batchgen.results.ancestry import StoredJob
from batchgen.results.losses import LOST, lost_rows
from batchgen.results.matching import comparable
from batchgen.results.scratch import scratch_database
from batchgen.results.status import read_status
from batchgen.results.summary import Tokens
from batchgen.sources.names import lookup, normal
from batchgen.sources.result_fields import fields_of

# These are the confusion table's columns for an answer that is no gold label, and for no answer.
_OTHER = "(other)"
_NOT_OK = "(not ok)"
_COLUMNS = ["id", "status", "error_code", "text", "texts", "input"]
_MAX_MISTAKES = 5
_MAX_LABELS = 100
_MAX_FIELD_NAMES = 200  # that are remembered for an error message
_SHOWN_FIELDS = 3
_SHOWN_CHARS = 300


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Label(_Model):
    label: str
    records: int
    precision: float | None
    """None if it was never the answer."""
    recall: float


class Mistake(_Model):
    id: str
    gold: str
    answer: str
    input: str


class Difference(_Model):
    """Compares a job with the best one, on the records that both have."""

    shared: int
    only_best_right: int
    only_this_right: int
    p_value: float
    within_chance: bool


class JobScore(_Model):
    job: str
    output: str
    model: str
    records: int = 0
    """Those that have a gold label, and that every job was given."""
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
    """Counts by the gold label, and then by the answer."""
    mistakes: list[Mistake] = []


class Scores(_Model):
    gold: list[JobScore]
    """In the order in which the jobs were given."""
    warnings: list[str] = []


class _GradedRow(NamedTuple):
    """Holds one labelled row, in the columns of a job's table."""

    record_key: bytes
    is_piece: bool  # an item or a chunk of its record
    is_lost: bool
    gold_text: str  # as the input has it
    gold_key: str  # equal to `answer_key` if the answer is right
    answer_key: str | None  # None if the row is not ok
    mistake: str | None  # a Mistake, as JSON


def score_jobs(jobs: Sequence[StoredJob], gold: str, answer: str | None) -> Scores:
    """Scores all the jobs on the same records: those that every one of them was given.

    `gold` names the kept field with the gold labels. `answer` names the field of a JSON answer that
    is scored in place of the whole text.
    """
    scores: dict[str, JobScore] = {}  # by the name of the job's table
    warnings = []
    with scratch_database() as database:
        for number, job in enumerate(jobs):
            table = f"job{number}"
            summary = read_status(job.output)
            facts = summary.model_dump(include={"output", "model", "tokens", "gpu_hours", "cost"})
            score = JobScore(job=summary.name, **facts)
            scores[table] = score
            grader = _Grader(job, gold, answer)
            pairing.load_table(database, table, _GradedRow._fields, grader.keyed_rows())
            database.execute(f"CREATE INDEX {table}_records ON {table} (record_key, is_piece)")
            score.unlabelled = grader.unlabelled
            if summary.state in ("running", "interrupted"):
                warnings.append(f"{score.output} is not finished. Only its rows so far count.")

        _create_shared_tables(database, list(scores))
        for table, score in scores.items():
            _fill_in_accuracy(database, table, score)
            score.mistakes = _first_mistakes(database, table)
            _fill_in_labels(database, table, score)
            if score.not_shared:
                warnings.append(
                    f"{score.not_shared:,} records of {score.output} are not scored, because "
                    "another job was not given them, or has another right answer for them."
                )

        best = max(scores, key=lambda table: scores[table].accuracy)
        for table, score in scores.items():
            if table != best:
                score.against_best = _difference(database, best, table)
    return Scores(gold=list(scores.values()), warnings=warnings)


class _Grader:
    """Compares each answer of one job with its record's gold label."""

    def __init__(self, job: StoredJob, gold_field: str, answer_field: str | None) -> None:
        self._job = job
        self._gold_field = gold_field
        self._answer_field = answer_field
        self.unlabelled = 0
        # The rest tell whether a field was misnamed, and what the user may have meant.
        self._has_labels = False
        self._has_ok_rows = False
        self._has_answers = False
        self._kept_names: dict[str, None] = {}
        self._answer_names: dict[str, None] = {}

    def keyed_rows(self) -> Iterator[tuple[object, ...]]:
        """Yields each labelled row's key, and then the values of its `_GradedRow`."""
        for row in self._rows():
            fields = fields_of(row)
            _remember_names(self._kept_names, fields["input"])
            gold = _find_field(fields["input"], self._gold_field, prefix="input.")
            if not _as_text(gold):
                self.unlabelled += 1
                continue
            self._has_labels = True
            yield self._graded(row, fields, gold)
        self._require_fields()

    def _rows(self) -> Iterator[JsonObject]:
        """Yields the job's own rows, and then one for each record that its chain lost."""
        for rows in first_input.in_order(self._job, _COLUMNS):
            yield from rows.to_pylist()
        yield from lost_rows(self._job)

    def _graded(self, row: JsonObject, fields: JsonObject, gold: Any) -> tuple[object, ...]:
        answer = self._answer_in(fields)
        is_ok = row["status"] == Status.OK
        self._has_answers |= answer is not None
        self._has_ok_rows |= is_ok

        gold_key = comparable(gold)
        answer_key = comparable(answer) if is_ok else None
        gold_text = _as_text(gold)[:_SHOWN_CHARS]
        mistake = None
        if answer_key != gold_key:
            shown = _as_text(answer) if is_ok else f"({row['status']}: {row['error_code']})"
            mistake = Mistake(
                id=row["id"],
                gold=gold_text,
                answer=shown[:_SHOWN_CHARS],
                input=self._shown_input(fields["input"]),
            ).model_dump_json()

        # Two data sets may use the same ids, so the gold label is part of a record's key.
        record = [pairing.record_identity(row), gold_key]
        piece = pairing.piece_numbers(row)
        graded = _GradedRow(
            record_key=pairing.key_of(record),
            is_piece=bool(piece),
            is_lost=row["status"] == LOST,
            gold_text=gold_text,
            gold_key=gold_key,
            answer_key=answer_key,
            mistake=mistake,
        )
        return pairing.key_of([record, piece]), *graded

    def _answer_in(self, fields: JsonObject) -> Any:
        if not self._answer_field:
            return fields["text"]
        json_answer = fields["answer"]
        if not isinstance(json_answer, dict):
            return None
        _remember_names(self._answer_names, json_answer)
        return _find_field(json_answer, self._answer_field, prefix="answer.")

    def _shown_input(self, kept: JsonObject) -> str:
        """Shows a record by its longest fields, which are likeliest to be what was asked about."""
        hidden = {normal(self._gold_field), "id", "custom_id", "input"}
        texts = {name: _as_text(kept[name]) for name in kept if normal(name) not in hidden}
        longest_first = sorted(texts, key=lambda name: len(texts[name]), reverse=True)
        names = [name for name in longest_first[:_SHOWN_FIELDS] if texts[name]]
        return " | ".join(f"{name}: {texts[name][:_SHOWN_CHARS]}" for name in names)

    def _require_fields(self) -> None:
        url = self._job.output.url
        if not self._has_labels:
            hint = suggest(self._gold_field, self._kept_names)
            names = ", ".join(self._kept_names) or "none"
            raise UsageError(
                f"No row of {url} has a value in the field `{self._gold_field}`.{hint}\n"
                f"Its kept fields are: {names}. input.keep must not leave it out."
            )
        if self._answer_field and self._has_ok_rows and not self._has_answers:
            hint = suggest(self._answer_field, self._answer_names)
            raise UsageError(
                f"No answer in {url} is JSON with the field `{self._answer_field}`.{hint}"
            )


def _remember_names(names: dict[str, None], fields: JsonObject) -> None:
    room = max(0, _MAX_FIELD_NAMES - len(names))
    names.update(dict.fromkeys(itertools.islice(fields, room)))


def _find_field(fields: JsonObject, name: str, prefix: str) -> Any:
    """Finds a field whatever its case. Its name may have the `prefix` that a template gives it."""
    for spelling in (name, name.removeprefix(prefix)):
        value = lookup(fields, spelling)
        if value is not None:
            return value
    for key, value in fields.items():
        if normal(key) == normal(name):
            return value
    return None


def _as_text(value: Any) -> str:
    return "" if value is None else jsontext.as_text(value).strip()


def _create_shared_tables(database: sqlite3.Connection, tables: list[str]) -> None:
    """Makes a table `NAME_shared` for each job, with its rows that all the others were given."""
    for table in tables:
        conditions = [_is_also_in(other) for other in tables if other != table]
        is_shared = " AND ".join(conditions) or "TRUE"
        database.execute(
            f"CREATE TABLE {table}_shared AS "
            "SELECT gold_key, gold_text, answer_key, is_lost, rowid AS position "
            f"FROM {table} AS mine WHERE {is_shared} ORDER BY rowid"
        )


def _is_also_in(other: str) -> str:
    """Returns the SQL for whether another job was given the row that is called `mine`.

    A whole record, such as one that was lost before it was split, stands for all its pieces.
    """
    same_row = "row_key = mine.row_key AND nth = mine.nth"
    whole_and_piece = "record_key = mine.record_key AND is_piece = 1 - mine.is_piece"
    return (
        f"(EXISTS (SELECT 1 FROM {other} WHERE {same_row}) "
        f"OR EXISTS (SELECT 1 FROM {other} WHERE {whole_and_piece}))"
    )


def _fill_in_accuracy(database: sqlite3.Connection, table: str, score: JobScore) -> None:
    (labelled,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
    score.records, score.right, score.not_ok, score.lost = database.execute(
        "SELECT count(*), sum(gold_key IS answer_key), sum(answer_key IS NULL), sum(is_lost) "
        f"FROM {table}_shared"
    ).fetchone()
    if not score.records:
        raise UsageError(
            "The jobs have no labelled record in common, so they cannot be ranked.\n"
            "Records match by id and right answer, and those with no id only if they share a "
            "file. Run the jobs on the same records, or score each one alone."
        )
    score.not_shared = labelled - score.records
    score.accuracy = score.right / score.records
    score.low, score.high = significance.wilson_interval(score.right, score.records)


def _first_mistakes(database: sqlite3.Connection, table: str) -> list[Mistake]:
    rows = database.execute(
        f"SELECT mistake FROM {table}_shared JOIN {table} ON {table}.rowid = position "
        f"WHERE mistake IS NOT NULL ORDER BY position LIMIT {_MAX_MISTAKES}"
    )
    return [Mistake.model_validate_json(mistake) for (mistake,) in rows]


def _fill_in_labels(database: sqlite3.Connection, table: str, score: JobScore) -> None:
    """Fills in the confusion table, precision and recall, unless the gold labels are too many."""
    spellings = database.execute(
        "SELECT gold_key, min(gold_text) "
        f"FROM {table}_shared GROUP BY gold_key LIMIT {_MAX_LABELS + 1}"
    )
    label_of: dict[str, str] = dict(spellings)
    if len(label_of) > _MAX_LABELS:
        return
    counts = _count_pairs(database, table, label_of)
    labels = list(label_of.values())
    answers = {answer for _, answer in counts}
    columns = labels + [column for column in (_OTHER, _NOT_OK) if column in answers]

    score.confusion = {}
    for gold in labels:
        score.confusion[gold] = {answer: counts[gold, answer] for answer in columns}
    for label, row in score.confusion.items():
        right = row[label]
        records = sum(row.values())
        predicted = sum(counts[gold, label] for gold in labels)
        precision = right / predicted if predicted else None
        score.labels.append(
            Label(label=label, records=records, precision=precision, recall=right / records)
        )


def _count_pairs(
    database: sqlite3.Connection, table: str, label_of: dict[str, str]
) -> Counter[tuple[str, str]]:
    """Counts the rows by their gold label and their answer. `label_of` spells out each key."""
    counts: Counter[tuple[str, str]] = Counter()
    groups = database.execute(
        f"SELECT gold_key, answer_key, count(*) FROM {table}_shared GROUP BY gold_key, answer_key"
    )
    for gold_key, answer_key, count in groups:
        answer = _NOT_OK if answer_key is None else label_of.get(answer_key, _OTHER)
        counts[label_of[gold_key], answer] += count
    return counts


def _difference(database: sqlite3.Connection, best: str, other: str) -> Difference:
    best_is_right = f"({best}.gold_key IS {best}.answer_key)"
    other_is_right = f"({other}.gold_key IS {other}.answer_key)"
    shared, only_best_right, only_this_right = database.execute(
        "SELECT count(*), "
        f"total({best_is_right} AND NOT {other_is_right}), "
        f"total({other_is_right} AND NOT {best_is_right}) "
        f"FROM {best} JOIN {other} USING (row_key, nth)"
    ).fetchone()
    p_value = significance.mcnemar_p_value(int(only_best_right), int(only_this_right))
    return Difference(
        shared=shared,
        only_best_right=only_best_right,
        only_this_right=only_this_right,
        p_value=p_value,
        within_chance=p_value >= significance.LEVEL,
    )
