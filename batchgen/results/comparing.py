"""Holds two jobs' answers to the same records against each other."""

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
from batchgen.render.cells import MADE_FIELDS
from batchgen.results import first_input
from batchgen.results.ancestry import StoredJob, open_job
from batchgen.results.scratch import scratch_database
from batchgen.results.status import read_status
from batchgen.results.summary import Records, Tokens
from batchgen.sources.names import normal
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.state.output import GIVEN_TABLE

_EXAMPLES = 5
_SHOWN_CHARS = 300
_MAX_LABELS, _LABEL_CHARS = 30, 60
_SAME_SCORE, _SAME_COSINE = 0.01, 0.99
_COLUMNS = ["id", "status", "error_code", "text", "score", "embedding", "response", "input"]


class _Part(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Side(_Part):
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


class Difference(_Part):
    id: str
    a: str
    b: str


class Comparison(_Part):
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
    id: str
    is_ok: bool
    shown: str
    digest: bytes | None  # of a text
    score: float | None
    vector: bytes | None


def compare_jobs(
    a: OutputSpec, b: OutputSpec, sources: Sequence[InputSpec | None] = (None, None)
) -> Comparison:
    """`sources` are the job files' inputs, where those are known."""
    jobs = [open_job(source, spec) for source, spec in zip(sources, (a, b), strict=True)]
    sides = [Side.model_validate(read_status(job.output), from_attributes=True) for job in jobs]
    found = Comparison(a=sides[0], b=sides[1])
    with scratch_database() as database:
        _load(database, "a", jobs[0])
        _load(database, "b", jobs[1])
        for side, (mine, other) in zip((found.a, found.b), (("a", "b"), ("b", "a")), strict=True):
            alone = f"FROM {mine} LEFT JOIN {other} USING (name, nth) WHERE {other}.name IS NULL"
            (side.only,) = database.execute(f"SELECT count(*) {alone}").fetchone()
            first = database.execute(f"SELECT {mine}.id {alone} LIMIT {_EXAMPLES}")
            side.only_examples = [id_ for (id_,) in first]
        both = ", ".join(f"{side}.{field}" for side in "ab" for field in _Answer._fields)
        pairs = database.execute(f"SELECT {both} FROM a CROSS JOIN b USING (name, nth)")
        width = len(_Answer._fields)
        _count(found, ((_Answer(*row[:width]), _Answer(*row[width:])) for row in pairs))
    return found


def _load(database: sqlite3.Connection, table: str, job: StoredJob) -> None:
    batches = first_input.in_order(job, _COLUMNS)
    rows = (row for rows in batches for row in rows.to_pylist())
    named = ((_name_of(row), *_answer_of(row)) for row in rows)
    load_named(database, table, _Answer._fields, named)


def load_named(
    database: sqlite3.Connection,
    table: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
) -> None:
    """Takes rows that begin with their name. Tables then join on `name` and `nth`.

    So records match by id and piece, and several that share both match in their input order.
    """
    database.executescript(
        f"CREATE TABLE {table} (name, nth, {', '.join(columns)});"
        f"CREATE UNIQUE INDEX {table}_key ON {table} (name, nth)"
    )
    nth = f"(SELECT coalesce(max(nth), 0) + 1 FROM {table} WHERE name = ?1)"
    others = ", ".join(f"?{number}" for number in range(2, len(columns) + 2))
    database.executemany(f"INSERT INTO {table} VALUES (?1, {nth}, {others})", rows)


def _name_of(row: JsonObject) -> bytes:
    return _digest(jsontext.dumps([record_of(row), piece_of(row)]))


def record_of(row: JsonObject) -> object:
    """Returns what the row's record is known by in any job, which is usually its id."""
    made_from, _, number = row["id"].rpartition(":")
    if not made_from.endswith(f"/{GIVEN_TABLE}"):
        return row["id"]
    # An id made for a record of `submit(data=...)` names its own job's copy of the table.
    kept = jsontext.parse(row["input"])
    while isinstance(kept.get("input"), dict):
        kept = kept["input"]
    names = sorted(kept.keys() - MADE_FIELDS, key=normal)
    return [number, [kept[name] for name in names]]


def piece_of(row: JsonObject) -> list[list[int | None]]:
    """Returns the row's item and chunk numbers, from each step that split records."""
    kept = jsontext.parse(row["input"]) if "_index" in row["input"] else None
    numbers = []
    while isinstance(kept, dict):
        if "item_index" in kept or "chunk_index" in kept:
            numbers.append([kept.get("item_index"), kept.get("chunk_index")])
        kept = kept.get("input")
    return numbers


def _answer_of(row: JsonObject) -> _Answer:
    id_, text, score = row["id"][:_SHOWN_CHARS], row["text"], row["score"]
    if row["status"] != Status.OK:
        return _Answer(id_, False, f"({row['status']}: {row['error_code']})", None, None, None)
    if vector := row["embedding"]:
        shown = f"[{', '.join(f'{value:.3f}' for value in vector[:4])}, ...]"
        return _Answer(id_, True, shown, None, None, np.array(vector, np.float32).tobytes())
    if text is None and score is not None:
        return _Answer(id_, True, f"{score:.6g}", None, score, None)
    written = _canonical(text or "")
    unwritten = _unwritten(jsontext.parse(row["response"] or "{}"), has_text=bool(text))
    text = f"{written} {unwritten}".strip()
    return _Answer(id_, True, text[:_SHOWN_CHARS], _digest(text), score, None)


def _canonical(text: str) -> str:
    """The order of a JSON answer's keys, and white space around any answer, do not count."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    return text.strip()


def _unwritten(response: JsonObject, has_text: bool) -> str:
    """Returns an answer that is in no column: calls to tools, or several scores or vectors."""
    messages = (choice.get("message") or {} for choice in response.get("choices", ()))
    calls = [call.get("function") or {} for one in messages for call in one.get("tool_calls") or ()]
    calls += [item for item in response.get("output", ()) if "arguments" in item]
    if calls:
        return " ".join(map(_call_text, calls))
    return jsontext.dumps(response["data"]) if response.get("data") and not has_text else ""


def _call_text(call: JsonObject) -> str:
    arguments = _canonical(jsontext.as_text(call.get("arguments") or {}))
    return f"{call.get('name')}({arguments})"


def _count(found: Comparison, pairs: Iterator[tuple[_Answer, _Answer]]) -> None:
    counts, sums = Counter[str](), {"scores": 0.0, "vectors": 0.0}
    confusion: Counter[tuple[str, str]] | None = Counter()
    labels: set[str] = set()
    for a, b in pairs:
        counts["shared"] += 1
        is_same = a.is_ok == b.is_ok
        if a.is_ok and b.is_ok:
            is_same = a.digest is not None and a.digest == b.digest
            if a.score is not None and b.score is not None:
                counts["scores"] += 1
                sums["scores"] += abs(a.score - b.score)
                if a.digest is None and b.digest is None:
                    is_same = math.isclose(a.score, b.score, rel_tol=_SAME_SCORE)
            if a.vector and b.vector and len(a.vector) == len(b.vector):
                counts["vectors"] += 1
                sums["vectors"] += (cosine := _cosine(a.vector, b.vector))
                is_same = cosine >= _SAME_COSINE
            counts.update(compared=1, agree=is_same)
            if confusion is not None:
                confusion[a.shown, b.shown] += 1
                labels |= {a.shown, b.shown}
                are_labels = a.digest and b.digest and max(map(len, labels)) <= _LABEL_CHARS
                confusion = confusion if are_labels and len(labels) <= _MAX_LABELS else None
        if not is_same and len(found.examples) < _EXAMPLES:
            found.examples.append(Difference(id=a.id, a=a.shown, b=b.shown))
    found.shared, found.compared, found.agree = (
        counts["shared"],
        counts["compared"],
        counts["agree"],
    )
    found.agreement = found.agree / found.compared if found.compared else None
    found.mean_score_difference = sums["scores"] / counts["scores"] if counts["scores"] else None
    found.mean_cosine = sums["vectors"] / counts["vectors"] if counts["vectors"] else None
    if confusion:
        order = sorted(labels)
        found.confusion = {a: {b: confusion[a, b] for b in order} for a in order}


def _cosine(a: bytes, b: bytes) -> float:
    x, y = np.frombuffer(a, np.float32), np.frombuffer(b, np.float32)
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
