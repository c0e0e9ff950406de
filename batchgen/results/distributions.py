"""Works out how a job's labels and scores are distributed, for the report."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchgen import jsontext
from batchgen.records import Status
from batchgen.results import reading
from batchgen.results.answer_types import answer_properties
from batchgen.state import parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_BARS = 20
_MAX_COUNTED_LABELS = 1000
_MAX_SHOWN_LABELS = 20
_OTHER_LABELS = "(others)"


@dataclass(frozen=True)
class LabelCounts:
    name: str
    counts: dict[str, int]  # of the commonest labels, in falling order
    total: int


@dataclass
class ScoreHistogram:
    name: str
    low: float
    high: float
    counts: list[int] = field(default_factory=lambda: [0] * _BARS)  # for bars of equal width
    total: float = 0.0  # of the scores

    @property
    def mean(self) -> float:
        return self.total / sum(self.counts)

    def extend_range(self, score: float) -> None:
        self.low = min(self.low, score)
        self.high = max(self.high, score)

    def add(self, score: float) -> None:
        width = (self.high - self.low) or 1
        bar = int(_BARS * (score - self.low) / width)
        bar = max(0, min(bar, _BARS - 1))
        self.counts[bar] += 1
        self.total += score


def distributions_of(
    output: Output, ledger: Ledger
) -> tuple[list[LabelCounts], list[ScoreHistogram]]:
    """Reads the rows twice if there are scores: first for their range, and then to count them."""
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    histograms: dict[str, ScoreHistogram] = {}
    for name, value in _values(output, ledger):
        if not isinstance(value, float):
            _count_label(labels[name], value)
        elif name in histograms:
            histograms[name].extend_range(value)
        else:
            histograms[name] = ScoreHistogram(name, low=value, high=value)

    if histograms:
        for name, value in _values(output, ledger):
            if isinstance(value, float) and name in histograms:
                histograms[name].add(value)

    label_counts = [
        LabelCounts(name, dict(counts.most_common(_MAX_SHOWN_LABELS)), counts.total())
        for name, counts in labels.items()
    ]
    return label_counts, list(histograms.values())


def _count_label(counts: Counter[str], label: str) -> None:
    if label in counts or len(counts) < _MAX_COUNTED_LABELS:
        counts[label] += 1
    else:
        counts[_OTHER_LABELS] += 1


def _values(output: Output, ledger: Ledger) -> Iterator[tuple[str, str | float]]:
    """Yields the name of a field and its value: a label as text, and a score as a number."""
    settings = output.require_job().settings
    text_is_label = "request.choices" in settings or settings.get("request.task") == "classify"
    is_label = {  # for each property of the JSON answer that is a label or a number
        name: schema.is_label
        for name, schema in answer_properties(settings).items()
        if schema.is_label or schema.is_number
    }
    columns = ["status", "score"]
    if text_is_label or is_label:
        columns.append("text")

    for rows in reading.in_any_order(output, ledger, columns):
        rows = rows.filter(parts.is_status(rows, Status.OK))
        for score in rows["score"].drop_null().to_pylist():
            if math.isfinite(score):
                yield "score", score
        if "text" not in columns:
            continue
        for text in rows["text"].drop_null().to_pylist():
            if text_is_label:
                yield "text", text
            if is_label:
                yield from _values_in_answer(text, is_label)


def _values_in_answer(text: str, is_label: dict[str, bool]) -> Iterator[tuple[str, str | float]]:
    # An answer may not be a JSON object, or may have something else where a number belongs.
    with contextlib.suppress(ValueError, AttributeError, TypeError, OverflowError):
        answer = jsontext.parse(text)
        for name in is_label:
            value = answer.get(name)
            if value is None:
                continue
            if is_label[name]:
                yield f"answer.{name}", jsontext.as_text(value)
            else:
                yield f"answer.{name}", float(value)
