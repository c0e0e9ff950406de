"""Counts a job's labels, and how its scores are spread, for the report."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from batchgen import jsontext
from batchgen.records import Status
from batchgen.results import reading
from batchgen.results.answer_types import answer_properties
from batchgen.state import parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_BARS = 20
_MAX_COUNTED, _MAX_SHOWN = 1000, 20


@dataclass(frozen=True)
class Labels:
    name: str
    counts: list[tuple[str, int]]  # the commonest first
    total: int


@dataclass(frozen=True)
class Scores:
    name: str
    low: float
    high: float
    mean: float
    counts: list[int]  # in equal steps from `low` to `high`


def spread_of(output: Output, ledger: Ledger) -> tuple[list[Labels], list[Scores]]:
    """Reads the rows twice if there are scores: first for their range, and then to count them."""
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    ranges: dict[str, tuple[float, float]] = {}
    for name, value in _values(output, ledger):
        if isinstance(value, float):
            low, high = ranges.get(name, (value, value))
            ranges[name] = min(low, value), max(high, value)
        else:
            counts = labels[name]
            counts[value if value in counts or len(counts) < _MAX_COUNTED else "(others)"] += 1
    bars, sums = {name: [0] * _BARS for name in ranges}, dict.fromkeys(ranges, 0.0)
    for name, value in _values(output, ledger) if ranges else ():
        if isinstance(value, float) and name in ranges:
            low, high = ranges[name]
            bars[name][max(0, min(_BARS - 1, int(_BARS * (value - low) / (high - low or 1))))] += 1
            sums[name] += value
    return (
        [Labels(name, n.most_common(_MAX_SHOWN), n.total()) for name, n in labels.items()],
        [Scores(name, *ranges[name], sums[name] / sum(bars[name]), bars[name]) for name in ranges],
    )


def _values(output: Output, ledger: Ledger) -> Iterator[tuple[str, str | float]]:
    """Yields each label as text and each score as a number, with the field that it is in."""
    settings = output.require_job().settings
    has_labels = "request.choices" in settings or settings.get("request.task") == "classify"
    properties = {
        name: one.is_label
        for name, one in answer_properties(settings).items()
        if one.is_label or one.is_number
    }
    columns = ["status", "score"] + ["text"] * bool(has_labels or properties)
    for rows in reading.in_any_order(output, ledger, columns):
        rows = rows.filter(parts.is_status(rows, Status.OK))
        scores = rows["score"].drop_null().to_pylist()
        yield from (("score", score) for score in scores if math.isfinite(score))
        for text in rows["text"].drop_null().to_pylist() if "text" in columns else ():
            if has_labels:
                yield "text", text
            with contextlib.suppress(ValueError, AttributeError, TypeError, OverflowError):
                answer = jsontext.parse(text) if properties else {}
                for name, is_label in properties.items():
                    if (value := answer.get(name)) is not None:
                        yield (
                            f"answer.{name}",
                            jsontext.as_text(value) if is_label else float(value),
                        )
