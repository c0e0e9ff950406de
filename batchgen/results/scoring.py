"""Scores jobs' answers against a kept field that holds the right ones."""

import itertools
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from batchgen import jsontext
from batchgen.errors import UsageError, suggest
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import chance, reading
from batchgen.results.comparing import load_named, name_of
from batchgen.results.scratch import scratch_database
from batchgen.results.status import read_status
from batchgen.results.summary import Tokens
from batchgen.sources.names import lookup, normal
from batchgen.sources.result_fields import fields_of
from batchgen.spec.job import OutputSpec
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

OTHER, NOT_OK = "(other)", "(not ok)"
_COLUMNS = ["id", "status", "error_code", "text", "texts", "input", "source", "row"]
_MISTAKES, _MOST_LABELS, _SHOWN_CHARS = 5, 100, 300
_WHOLE = re.compile(r"(-?\d+)\.0+")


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
    """Those that have a right answer to go by."""
    right: int = 0
    accuracy: float = 0
    low: float = 0
    high: float = 0
    """With `low`, a 95% interval."""
    not_ok: int = 0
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


def score_jobs(specs: Sequence[OutputSpec], gold: str, answer: str | None) -> Scores:
    scores = Scores(gold=[])
    with scratch_database() as database:
        for number, output in enumerate(map(Output.open, specs)):
            summary = read_status(output)
            about = summary.model_dump(include={"output", "model", "tokens", "gpu_hours", "cost"})
            scores.gold.append(score := JobScore(job=summary.name, **about))
            judged = _judged(output, score, gold, answer)
            load_named(database, f"job{number}", ("written", "gold", "said"), judged)
            _count(database, f"job{number}", score)
            if summary.state in ("running", "interrupted"):
                scores.warnings.append(f"{output.url} is not finished. Only its rows so far count.")
        best = max(range(len(specs)), key=lambda number: scores.gold[number].accuracy)
        for number, score in enumerate(scores.gold):
            if number != best:
                score.against_best = found = _difference(database, f"job{best}", f"job{number}")
                if found.shared < max(score.records, scores.gold[best].records):
                    scores.warnings.append(
                        f"{score.output} has only {found.shared:,} records in common with the best "
                        "job. Their accuracies are over different records."
                    )
    return scores


def _judged(
    output: Output, score: JobScore, gold: str, answer: str | None
) -> Iterator[tuple[bytes, str, str, str | None]]:
    """Yields each labelled row's name, its label as written and as compared, and its answer."""
    kept, given, has_answer = dict[str, None](), dict[str, None](), not answer
    batches = reading.in_input_order(output, Ledger(output), _COLUMNS)
    for row in (row for rows in batches for row in rows.to_pylist()):
        fields = fields_of(row)
        kept.update(dict.fromkeys(itertools.islice(fields["input"], max(0, 200 - len(kept)))))
        if not (right := _text(_field(fields["input"], gold, "input."))):
            score.unlabelled += 1
            continue
        said: Any = row["text"]
        if answer:
            found = fields["answer"] if isinstance(fields["answer"], dict) else {}
            given.update(dict.fromkeys(itertools.islice(found, max(0, 200 - len(given)))))
            said = _field(found, answer, "answer.")
            has_answer |= said is not None
        is_ok = row["status"] == Status.OK
        if not (is_ok and _label(said) == _label(right)) and len(score.mistakes) < _MISTAKES:
            shown = _text(said) if is_ok else f"({row['status']}: {row['error_code']})"
            score.mistakes.append(_mistake(row["id"], right, shown, fields["input"], gold))
        score.records += 1
        score.not_ok += not is_ok
        yield name_of(row), right[:_SHOWN_CHARS], _label(right), _label(said) if is_ok else None
    if not score.records:
        raise UsageError(
            f"No row of {output.url} has a value in the field `{gold}`.{suggest(gold, kept)}\n"
            f"Its kept fields are: {', '.join(kept) or 'none'}. input.keep must not leave it out."
        )
    if answer and not has_answer and score.not_ok < score.records:
        raise UsageError(
            f"No answer in {output.url} is JSON with the field `{answer}`.{suggest(answer, given)}"
        )


def _field(fields: JsonObject, name: str, home: str) -> Any:
    """Finds it whatever its case, and also after the name of its `home`, as a template has it."""
    for way in (name, name.removeprefix(home)):
        if (value := lookup(fields, way)) is not None:
            return value
    return next((value for key, value in fields.items() if normal(key) == normal(name)), None)


def _text(value: Any) -> str:
    return "" if value is None else jsontext.as_text(value).strip()


def _label(value: Any) -> str:
    """A table may hold the label 4 as 4.0."""
    text = _text(value).casefold()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _mistake(id_: str, right: str, said: str, kept: JsonObject, gold: str) -> Mistake:
    hidden = {normal(gold), "id", "custom_id", "input"}
    texts = {name: _text(value) for name, value in kept.items() if normal(name) not in hidden}
    longest = sorted(texts, key=lambda name: -len(texts[name]))[:3]
    shown = " | ".join(f"{name}: {texts[name][:_SHOWN_CHARS]}" for name in longest if texts[name])
    return Mistake(id=id_, gold=right[:_SHOWN_CHARS], answer=said[:_SHOWN_CHARS], input=shown)


def _count(database: sqlite3.Connection, table: str, score: JobScore) -> None:
    (score.right,) = database.execute(f"SELECT count(*) FROM {table} WHERE gold = said").fetchone()
    score.accuracy = score.right / score.records
    score.low, score.high = chance.interval(score.right, score.records)
    spelt = f"SELECT gold, min(written) FROM {table} GROUP BY gold LIMIT {_MOST_LABELS + 1}"
    if len(names := dict(database.execute(spelt))) > _MOST_LABELS:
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
