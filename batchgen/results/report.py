"""Writes one self-contained HTML page about a job."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources
from pathlib import Path

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Status
from batchgen.results import histogram, reading
from batchgen.results.advice import remedies
from batchgen.results.destination import FileDestination
from batchgen.results.spread import spread_of
from batchgen.results.status import read_status
from batchgen.sources.result_fields import Inherited
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import resolve
from batchgen.state import parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch

_BARS = 60
_SAMPLES = 12
_FIELDS = 12


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[tuple[str, float]]
    ticks: list[str]  # spread evenly under the bars


def write_report(
    spec: OutputSpec, destination: str, *, source: InputSpec | None = None, overwrite: bool = False
) -> str:
    """Returns where the page is. `source` is the job file's input, if that is known."""
    output = Output.open(spec)
    summary, ledger = read_status(output), Ledger(output)
    url = resolve(destination, Path.cwd())
    place = FileDestination(spec, ledger, url, source, overwrite=overwrite)
    html = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = lambda value: (
        f"{value:,.0f}" if value >= 10 or value % 1 == 0 else f"{value:.2f}"
    )
    environment.filters["duration"] = lambda seconds: timedelta(seconds=round(seconds))
    environment.filters["as_text"] = jsontext.as_text
    environment.filters["fields"] = lambda text: _fields(text, bool(ledger.origins))
    labels, scores = spread_of(output, ledger)
    page = environment.from_string(html).render(
        summary=summary,
        charts=_charts(output, ledger),
        labels=labels,
        scores=scores,
        samples=_samples(output, ledger),
        remedies=remedies,
    )
    with explaining_full_scratch(), place.file() as file:
        file.write(page.encode())
    return url


def _fields(text: str, is_chained: bool) -> list[tuple[str, object]]:
    kept = jsontext.parse(text)
    if is_chained:
        kept = {name: value for name, value in Inherited(kept).items() if name != "input"}
    return list(kept.items())[:_FIELDS]


def _charts(output: Output, ledger: Ledger) -> list[Chart]:
    seconds: Counter[int] = Counter()
    lengths: dict[str, Counter[int]] = {"prompt": Counter()}
    if ledger.tally.completion_tokens:  # scores and embeddings have none
        lengths["completion"] = Counter()
    columns = ["finished_at", "prompt_tokens", "completion_tokens"]
    for rows in reading.in_any_order(output, ledger, columns):
        seconds.update(pc.divide(rows["finished_at"].cast(pa.int64()), 10**6).to_pylist())
        for name, counts in lengths.items():
            counts.update(map(histogram.bucket_of, rows[f"{name}_tokens"].drop_null().to_pylist()))
    bars = _over_time(seconds)
    charts = [Chart("Records a second", bars, [label for label, _ in bars[:1] + bars[-1:]])]
    for name, counts in lengths.items():
        buckets = histogram.buckets(counts)
        bars = [(f"{b.low:,}-{b.high:,}", float(b.records)) for b in buckets]
        edges = [b.low for b in buckets[:1]] + [b.high + 1 for b in buckets]
        ticks = [str(edge) if edge < 1024 else f"{edge >> 10}k" for edge in edges]
        charts.append(Chart(f"Records by {name} tokens", bars, ticks))
    return [chart for chart in charts if chart.bars]


def _over_time(seconds: Counter[int]) -> list[tuple[str, float]]:
    if not seconds:
        return []
    start = min(seconds)
    step = math.ceil((max(seconds) - start + 1) / _BARS)
    totals = [0] * ((max(seconds) - start) // step + 1)
    for second, count in seconds.items():
        totals[(second - start) // step] += count
    times = (datetime.fromtimestamp(start + n * step, UTC) for n in range(len(totals)))
    return [(f"{at:%d %b %H:%M:%S}", n / step) for at, n in zip(times, totals, strict=True)]


def _samples(output: Output, ledger: Ledger) -> list[JsonObject]:
    names = [name for name in sorted(ledger.parts) if ledger.parts[name].tally.ok]
    names = names[:: max(1, len(names) // _SAMPLES)][:_SAMPLES]
    columns = ["id", "status", "input", "text", "finish_reason", "score"]
    samples = []
    for name in names:
        rows = parts.read_rows(output, name, columns)
        samples += rows.filter(parts.is_status(rows, Status.OK))[
            : _SAMPLES // len(names)
        ].to_pylist()
    return samples
