"""Compares two jobs' answers to the same records."""

import hashlib
import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
from pydantic import BaseModel, ConfigDict

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import first_input, pairing
from batchgen.results.ancestry import StoredJob, open_job
from batchgen.results.scratch import scratch_database
from batchgen.results.status import read_status
from batchgen.results.summary import Records, Tokens
from batchgen.spec.job import InputSpec, OutputSpec

_MAX_EXAMPLES = 5
_SHOWN_CHARS = 300
_SHOWN_DIMENSIONS = 4
# Answers count as labels if they are this few and this short.
_MAX_LABELS = 30
_MAX_LABEL_CHARS = 60
# Two scores, or two vectors, agree if they are this close.
_SCORE_TOLERANCE = 0.01
_MIN_COSINE = 0.99
_COLUMNS = ["id", "status", "error_code", "text", "score", "embedding", "response", "input"]


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Side(_Model):
    name: str
    output: str
    model: str
    state: str
    records: Records
    tokens: Tokens
    gpu_hours: float
    cost: float | None
    only: int = 0
    """Records that the other job does not have."""
    only_examples: list[str] = []


class Difference(_Model):
    id: str
    a: str
    b: str


class Comparison(_Model):
    a: Side
    b: Side
    shared: int = 0
    """Records that both jobs have."""
    compared: int = 0
    """Of those, the ones that are `ok` in both."""
    agree: int = 0
    agreement: float | None = None
    confusion: dict[str, dict[str, int]] | None = None
    """Counts by the label in A, and then in B, if the answers are a few short texts."""
    mean_score_difference: float | None = None
    mean_cosine: float | None = None
    examples: list[Difference] = []


class _Answer(NamedTuple):
    """Holds one row, in the columns of a job's table."""

    id: str
    is_ok: bool
    shown: str
    text_digest: bytes | None = None
    score: float | None = None
    vector: bytes | None = None


def compare_jobs(
    a: OutputSpec, b: OutputSpec, sources: Sequence[InputSpec | None] = (None, None)
) -> Comparison:
    """`sources` are the job files' inputs, where those are known."""
    source_a, source_b = sources
    job_a = open_job(source_a, a)
    job_b = open_job(source_b, b)
    comparison = Comparison(a=_side_of(job_a), b=_side_of(job_b))
    with scratch_database() as database:
        pairing.load_table(database, "a", _Answer._fields, _keyed_answers(job_a))
        pairing.load_table(database, "b", _Answer._fields, _keyed_answers(job_b))
        _count_unpaired(database, comparison.a, table="a", other="b")
        _count_unpaired(database, comparison.b, table="b", other="a")
        _count_agreement(comparison, _pairs(database))
    return comparison


def _side_of(job: StoredJob) -> Side:
    return Side.model_validate(read_status(job.output), from_attributes=True)


def _keyed_answers(job: StoredJob) -> Iterator[tuple[object, ...]]:
    for rows in first_input.in_order(job, _COLUMNS):
        for row in rows.to_pylist():
            key = pairing.key_of([pairing.record_identity(row), pairing.piece_numbers(row)])
            yield key, *_answer_of(row)


def _answer_of(row: JsonObject) -> _Answer:
    id_ = row["id"][:_SHOWN_CHARS]
    if row["status"] != Status.OK:
        return _Answer(id_, is_ok=False, shown=f"({row['status']}: {row['error_code']})")

    if embedding := row["embedding"]:
        start = ", ".join(f"{value:.3f}" for value in embedding[:_SHOWN_DIMENSIONS])
        vector = np.array(embedding, np.float32).tobytes()
        return _Answer(id_, is_ok=True, shown=f"[{start}, ...]", vector=vector)

    text = row["text"]
    score = row["score"]
    if text is None and score is not None:
        return _Answer(id_, is_ok=True, shown=f"{score:.6g}", score=score)

    response = jsontext.parse(row["response"] or "{}")
    rest = _answer_outside_columns(response, has_text=bool(text))
    whole = f"{_canonical(text or '')} {rest}".strip()
    digest = hashlib.blake2b(whole.encode(), digest_size=16).digest()
    return _Answer(id_, is_ok=True, shown=whole[:_SHOWN_CHARS], text_digest=digest, score=score)


def _canonical(text: str) -> str:
    """The order of a JSON answer's keys, and white space around any answer, do not count."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    return text.strip()


def _answer_outside_columns(response: JsonObject, has_text: bool) -> str:
    """Returns what only `response` has: calls to tools, or several scores or vectors."""
    if calls := _tool_calls_in(response):
        return " ".join(map(_call_text, calls))
    if response.get("data") and not has_text:
        return jsontext.dumps(response["data"])
    return ""


def _tool_calls_in(response: JsonObject) -> list[JsonObject]:
    calls = []
    for choice in response.get("choices", ()):
        message = choice.get("message") or {}
        for call in message.get("tool_calls") or ():
            calls.append(call.get("function") or {})
    for item in response.get("output", ()):  # of the Responses API
        if "arguments" in item:
            calls.append(item)
    return calls


def _call_text(call: JsonObject) -> str:
    arguments = _canonical(jsontext.as_text(call.get("arguments") or {}))
    return f"{call.get('name')}({arguments})"


def _count_unpaired(database: sqlite3.Connection, side: Side, table: str, other: str) -> None:
    """Fills in the records that are in `table`, and not in `other`."""
    unpaired = f"FROM {table} LEFT JOIN {other} USING (row_key, nth) WHERE {other}.row_key IS NULL"
    (side.only,) = database.execute(f"SELECT count(*) {unpaired}").fetchone()
    examples = database.execute(f"SELECT {table}.id {unpaired} LIMIT {_MAX_EXAMPLES}")
    side.only_examples = [id_ for (id_,) in examples]


def _pairs(database: sqlite3.Connection) -> Iterator[tuple[_Answer, _Answer]]:
    a_columns = ", ".join(f"a.{field}" for field in _Answer._fields)
    b_columns = ", ".join(f"b.{field}" for field in _Answer._fields)
    # CROSS JOIN makes SQLite go through `a` in the outer loop, so pairs come in A's input order.
    query = f"SELECT {a_columns}, {b_columns} FROM a CROSS JOIN b USING (row_key, nth)"
    width = len(_Answer._fields)
    for row in database.execute(query):
        yield _Answer(*row[:width]), _Answer(*row[width:])


def _count_agreement(comparison: Comparison, pairs: Iterable[tuple[_Answer, _Answer]]) -> None:
    shared = 0
    compared = 0
    agree = 0
    score_differences = _Mean()
    cosines = _Mean()
    confusion = _Confusion()
    for a, b in pairs:
        shared += 1
        if a.is_ok and b.is_ok:
            compared += 1
            if a.score is not None and b.score is not None:
                score_differences.add(abs(a.score - b.score))
            cosine = _cosine(a.vector, b.vector)
            if cosine is not None:
                cosines.add(cosine)
            confusion.add(a, b)
            is_same = _is_same_answer(a, b, cosine)
            if is_same:
                agree += 1
        else:
            is_same = a.is_ok == b.is_ok  # two failures are not shown as a difference
        if not is_same and len(comparison.examples) < _MAX_EXAMPLES:
            comparison.examples.append(Difference(id=a.id, a=a.shown, b=b.shown))

    comparison.shared = shared
    comparison.compared = compared
    comparison.agree = agree
    comparison.agreement = agree / compared if compared else None
    comparison.mean_score_difference = score_differences.value()
    comparison.mean_cosine = cosines.value()
    comparison.confusion = confusion.table()


def _is_same_answer(a: _Answer, b: _Answer, cosine: float | None) -> bool:
    if cosine is not None:
        return cosine >= _MIN_COSINE
    if a.text_digest is not None or b.text_digest is not None:
        return a.text_digest == b.text_digest
    if a.score is not None and b.score is not None:
        return math.isclose(a.score, b.score, rel_tol=_SCORE_TOLERANCE)
    return False


def _cosine(a: bytes | None, b: bytes | None) -> float | None:
    """Returns None unless there are two vectors, of one length."""
    if not (a and b and len(a) == len(b)):
        return None
    x = np.frombuffer(a, np.float32)
    y = np.frombuffer(b, np.float32)
    norms = np.linalg.norm(x) * np.linalg.norm(y)
    return float(x @ y / (norms or 1))


class _Mean:
    def __init__(self) -> None:
        self._sum = 0.0
        self._count = 0

    def add(self, value: float) -> None:
        self._sum += value
        self._count += 1

    def value(self) -> float | None:
        return self._sum / self._count if self._count else None


class _Confusion:
    """Counts the pairs of answers, and gives up once the answers turn out not to be labels."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._labels: set[str] = set()
        self._are_labels = True

    def add(self, a: _Answer, b: _Answer) -> None:
        if not self._are_labels:
            return
        self._counts[a.shown, b.shown] += 1
        self._labels |= {a.shown, b.shown}
        are_texts = a.text_digest is not None and b.text_digest is not None
        are_short = max(len(a.shown), len(b.shown)) <= _MAX_LABEL_CHARS
        self._are_labels = are_texts and are_short and len(self._labels) <= _MAX_LABELS

    def table(self) -> dict[str, dict[str, int]] | None:
        if not (self._are_labels and self._counts):
            return None
        labels = sorted(self._labels)
        table = {}
        for a in labels:
            table[a] = {b: self._counts[a, b] for b in labels}
        return table
