"""Writes one self-contained HTML page about a job."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import cascade, histogram, reading
from batchgen.results.advice import remedies
from batchgen.results.destination import FileDestination
from batchgen.results.distributions import distributions_of
from batchgen.results.status import read_status
from batchgen.sources.result_fields import Inherited
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import resolve
from batchgen.state import parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch

_MAX_TIME_BARS = 60
_MAX_SAMPLES = 12
_MAX_FIELDS = 12  # of a sample
_MICROSECONDS_IN_SECOND = 10**6


class Bar(NamedTuple):
    label: str
    value: float


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    ticks: list[str]  # spread evenly under the bars


def write_report(
    spec: OutputSpec, destination: str, *, source: InputSpec | None = None, overwrite: bool = False
) -> str:
    """Returns where the page is. `source` is the job file's input, if that is known."""
    output = Output.open(spec)
    summary = read_status(output)
    ledger = Ledger(output)
    url = resolve(destination, Path.cwd())
    target = FileDestination(spec, ledger, url, source, overwrite=overwrite)
    labels, scores = distributions_of(output, ledger)
    page = _template(is_chained=bool(ledger.origins)).render(
        summary=summary,
        charts=_charts(output, ledger),
        labels=labels,
        scores=scores,
        samples=_samples(output, ledger),
        remedies=remedies,
        facts_about_cascade=cascade.facts_about,
    )
    with explaining_full_scratch(), target.file() as file:
        file.write(page.encode())
    return url


def _template(is_chained: bool) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = _number_text
    environment.filters["duration"] = lambda seconds: timedelta(seconds=round(seconds))
    environment.filters["percent"] = cascade.percent
    environment.filters["as_text"] = jsontext.as_text
    environment.filters["fields"] = lambda text: _kept_fields(text, is_chained)
    html = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(html)


def _number_text(value: float) -> str:
    if value >= 10 or value % 1 == 0:
        return f"{value:,.0f}"
    return f"{value:.2f}"


def _kept_fields(text: str, is_chained: bool) -> list[tuple[str, object]]:
    """Returns the first fields in a row's `input`. In a chain, those of earlier steps count too."""
    kept = jsontext.parse(text)
    if is_chained:
        kept = {name: value for name, value in Inherited(kept).items() if name != "input"}
    return list(kept.items())[:_MAX_FIELDS]


def _charts(output: Output, ledger: Ledger) -> list[Chart]:
    records_by_second: Counter[int] = Counter()
    records_by_length: dict[str, Counter[int]] = {"prompt": Counter()}
    if ledger.tally.completion_tokens:  # scores and embeddings have none
        records_by_length["completion"] = Counter()
    columns = ["finished_at", "prompt_tokens", "completion_tokens"]
    for rows in reading.in_any_order(output, ledger, columns):
        microseconds = rows["finished_at"].cast(pa.int64())
        records_by_second.update(pc.divide(microseconds, _MICROSECONDS_IN_SECOND).to_pylist())
        for name, counts in records_by_length.items():
            lengths = rows[f"{name}_tokens"].drop_null().to_pylist()
            counts.update(map(histogram.bucket_of, lengths))

    charts = []
    if records_by_second:
        charts.append(_throughput_chart(records_by_second))
    for name, counts in records_by_length.items():
        if counts:
            charts.append(_length_chart(f"Records by {name} tokens", counts))
    return charts


def _throughput_chart(records_by_second: Counter[int]) -> Chart:
    first = min(records_by_second)
    last = max(records_by_second)
    bar_seconds = math.ceil((last - first + 1) / _MAX_TIME_BARS)
    totals = [0] * ((last - first) // bar_seconds + 1)
    for second, count in records_by_second.items():
        totals[(second - first) // bar_seconds] += count
    bars = []
    for number, total in enumerate(totals):
        start = datetime.fromtimestamp(first + number * bar_seconds, UTC)
        bars.append(Bar(f"{start:%d %b %H:%M:%S}", total / bar_seconds))
    return Chart("Records a second", bars, ticks=[bars[0].label, bars[-1].label])


def _length_chart(title: str, counts: Counter[int]) -> Chart:
    buckets = histogram.buckets(counts)
    bars = [Bar(f"{bucket.low:,}-{bucket.high:,}", float(bucket.records)) for bucket in buckets]
    edges = [buckets[0].low] + [bucket.high + 1 for bucket in buckets]
    ticks = [str(edge) if edge < 1024 else f"{edge // 1024}k" for edge in edges]
    return Chart(title, bars, ticks)


def _samples(output: Output, ledger: Ledger) -> list[JsonObject]:
    """Returns the first `ok` rows of a few parts, which are spread over the job."""
    names = [name for name in sorted(ledger.parts) if ledger.parts[name].tally.ok]
    if not names:
        return []
    spacing = max(1, len(names) // _MAX_SAMPLES)
    spread_out = names[::spacing]
    chosen = spread_out[:_MAX_SAMPLES]
    rows_per_part = _MAX_SAMPLES // len(chosen)
    columns = ["id", "status", "input", "text", "finish_reason", "score"]
    samples = []
    for name in chosen:
        rows = parts.read_rows(output, name, columns)
        ok_rows = rows.filter(parts.is_status(rows, Status.OK))
        samples += ok_rows[:rows_per_part].to_pylist()
    return samples
