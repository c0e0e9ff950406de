"""Words summaries and progress for a person, and holds the formats that all commands share."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from batchgen.cli.invocation import Invocation
from batchgen.results import advice

if TYPE_CHECKING:
    from batchgen.launch.warm import WarmEngine
    from batchgen.results.summary import ErrorExample, LimitForecast, Summary

# The last range stands for the bytes of a file's name that are not UTF-8, and cannot be printed.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_MAX_REPLICAS = 16
_ORDERS = {"job": "across the whole job", "window": "within windows", "none": "as in the input"}
_SIDE_STAGES = {"cheap": "asking the cheap model", "audit": "asking the main model for its sample"}
_MAX_LABELS = 12
_WIDTH = 100
_CAUSES = {
    "engine": "the engine",
    "host_cpu": "the host's CPU",
    "reading": "reading the input",
    "storage": "storage",
    "program": "the program, or its turns",
}


def status_text(summary: "Summary", where: tuple[str, ...], overrides: tuple[str, ...]) -> str:
    from batchgen.chain.status import ChainSummary, NotBegun

    if not isinstance(summary, ChainSummary):
        return summary_text(summary, Invocation(where[0], overrides))
    lines = []
    for step, location in zip(summary.steps, where, strict=True):
        if isinstance(step, NotBegun):
            lines.append(f"{step.name}: not begun")
        else:
            lines.append(summary_text(step, Invocation(location, overrides)))
    if not summary.is_chain:
        return plain("\n".join(lines))
    code = "" if summary.exit_code is None else f", with exit code {summary.exit_code}"
    lines.append(f"The chain: {summary.state.replace('_', ' ')}{code}")
    of_steps = "\n".join(lines)
    for warning in summary.warnings:
        if plain(warning) not in of_steps:
            lines.append(f"Warning: {warning}")
    if summary.error:
        lines.append(summary.error)
    return plain("\n".join(lines))


def progress_line(summary: "Summary") -> str:
    records = summary.records
    timings = summary.timings
    may_grow = "" if summary.input_fully_read else "+"
    facts = [f"{records.total - records.pending:,}/{records.total:,}{may_grow} records"]
    if summary.is_retrying:
        facts.append(f"{summary.rounds[-1].pending:,} to retry")
    if not_ok := records.invalid + records.failed:
        facts.append(f"{not_ok:,} not ok")
    if timings.records_per_s:
        facts.append(f"{timings.records_per_s:,.1f} records/s")
    if timings.tokens_per_s:
        facts.append(f"{timings.tokens_per_s:,.0f} tokens/s")
    if timings.time_left_s is not None:
        facts.append(f"{_duration(timings.time_left_s)} left")
    if summary.limit_forecasts:
        first = summary.limit_forecasts[0]
        facts.append(f"limits.{first.key} in {_duration(first.time_left_s)}")
    if summary.ordering and summary.ordering.stage:
        stage = summary.ordering.stage
        left = "" if stage.time_left_s is None else f", {_duration(stage.time_left_s)} left"
        facts.append(f"ordering the job ({stage.name}, {stage.share_done:.0%}{left})")
    if side := summary.side_progress:
        facts.append(f"{_SIDE_STAGES[side.name]} ({side.done:,}/{side.total:,})")
    if summary.activity not in (None, "running"):
        facts.append(str(summary.activity))
    if summary.trouble:
        facts.append(summary.trouble)
    return plain(", ".join(facts))


def summary_text(summary: "Summary", invocation: Invocation | None = None) -> str:
    """`invocation` is what was typed, so that the suggested commands can be pasted."""
    invocation = invocation or Invocation()
    invocation = replace(invocation, address=invocation.address or summary.address)
    state = summary.state.replace("_", " ")
    lines = [f"{summary.name}: {state}, after {_duration(summary.timings.elapsed_s)}"]
    if summary.state == "running":
        lines.append(_line("progress", progress_line(summary)))
    lines += _record_lines(summary)
    lines += _cascade_lines(summary)
    lines += _token_lines(summary)
    lines += _engine_lines(summary)
    lines.append(_line("results", f"{summary.output}/results/"))
    lines += _advice_lines(summary, invocation.submit_arguments)
    lines += [f"Warning: {warning}" for warning in summary.warnings]
    lines += [forecast_text(summary, forecast) for forecast in summary.limit_forecasts]
    if summary.error:
        lines.append(summary.error)
    return plain("\n".join(lines))


def forecast_text(summary: "Summary", forecast: "LimitForecast") -> str:
    from batchgen.state.spending import amount

    limit = f"limits.{forecast.key} ({amount(forecast.limit)})"
    needed = amount(float(f"{forecast.needed:.3g}"))
    need = f"The whole job would need {'over' if forecast.stage else 'about'} {needed}"
    if summary.state != "running":
        return f"{need} for {limit}."
    if forecast.stage:
        work = _SIDE_STAGES[forecast.stage]
    elif summary.is_retrying:
        work = "the rows to retry"
    else:
        work = "the records"
    return (
        f"Warning: {limit} will stop the job in about {_duration(forecast.time_left_s)}, "
        f"{min(forecast.share_done, 0.99):.0%} of the way through {work}. {need}. "
        "Its work is kept: to go on, raise the limit and run the same command."
    )


def _line(label: str, value: str) -> str:
    return f"  {label:<12}{value}"


def _record_lines(summary: "Summary") -> list[str]:
    records = summary.records
    counts = [f"{records.ok:,} of {records.total:,} ok"]
    for name in ("invalid", "failed", "pending", "deduplicated"):
        if count := getattr(records, name):
            counts.append(f"{count:,} {name}")
    lines = [_line("records", ", ".join(counts))]
    if sync := summary.sync:
        lines.append(
            _line("sync", f"{sync.kept:,} kept, {sync.run:,} run, {sync.dropped:,} dropped")
        )
    elif summary.kept_answers:
        remark = f"{summary.kept_answers:,} records of the changed input kept their answers"
        lines.append(_line("", remark))
    remarks = {
        "rows repeat another's id": records.repeated_ids,
        "rows were made by earlier code; `batchgen retry --where` runs them again": (
            records.by_earlier_code
        ),
        "input records have an empty list, and so no row": records.without_items,
        "files were skipped as hidden or not data": summary.skipped_files,
    }
    for remark, count in remarks.items():
        if count:
            lines.append(_line("", f"{count:,} {remark}"))
    if summary.state == "interrupted" and records.pending and summary.timings.last_answer_at:
        remark = "pending includes answers saved in the journal; those are not run again"
        lines.append(_line("", remark))
    return lines


def _cascade_lines(summary: "Summary") -> list[str]:
    if summary.cascade is None:
        return []
    from batchgen.results.cascade import facts_about, percent

    cascade = summary.cascade
    lines = []
    for heading, sentence in facts_about(summary):
        lines += _wrapped(heading, sentence)
    if not cascade.cheap:
        return lines
    if cascade.saved_cost is not None and cascade.saved_cost > 0:
        lines.append(_line("", f"That is about {money(cascade.saved_cost)} less in all."))
    tested = {name: label for name, label in cascade.labels.items() if label.tested}
    recalls = [
        f"{name} {percent(label.recall or 0)} of {label.audited:,}"
        for name, label in sorted(tested.items(), key=lambda item: item[1].recall or 0)
    ]
    if recalls:
        lines += _wrapped("recall", f"In the audit: {_first_labels(recalls)}")
    untested = [
        name for name, label in cascade.labels.items() if label.promised and not label.tested
    ]
    if untested:
        lines += _wrapped("not tested", f"Too rare in the audit: {_first_labels(untested)}")
    return lines


def _first_labels(labels: list[str]) -> str:
    text = one_line(", ".join(labels[:_MAX_LABELS]))
    if len(labels) > _MAX_LABELS:
        text += f", and {len(labels) - _MAX_LABELS:,} more, which `batchgen report` lists"
    return text


def _wrapped(label: str, text: str) -> list[str]:
    width = _WIDTH - len(_line("", ""))
    first, *others = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [_line(label, first), *(_line("", line) for line in others)]


def _token_lines(summary: "Summary") -> list[str]:
    tokens = summary.tokens
    spent = summary.spent
    lines = []
    if tokens.prompt:
        prompt = f"{tokens.prompt:,} prompt ({summary.cache_hit_rate or 0:.0%} from the cache)"
        lines.append(_line("tokens", f"{prompt}, {tokens.completion:,} completion"))
    if spent_tokens := spent.prompt_tokens + spent.completion_tokens:
        total = f"{spent_tokens:,} tokens over all tries"
        if spent.estimated_tokens > 0:
            total += f", {spent.estimated_tokens:,} by estimate"
        lines.append(_line("spent", total))
    if summary.recomputed_tokens:
        remark = f"{summary.recomputed_tokens:,} tokens were computed twice, as the cache was full"
        lines.append(_line("", remark))
    return lines


def _engine_lines(summary: "Summary") -> list[str]:
    lines = []
    if order := summary.ordering:
        lines.append(_line("order", order_text(order.mode, order.saving, order.is_estimate)))
    paths = summary.paths
    if paths and (paths.direct or paths.serving):
        counts = f"{paths.direct:,} direct, {paths.serving:,} through vLLM's serving code"
        lines.append(_line("path", counts))
    if bottleneck := summary.bottleneck:
        cause = f"{_CAUSES[bottleneck.cause]}, {bottleneck.share:.0%} of the time"
        lines.append(_line("bottleneck", cause))
        lines.append(_line("", bottleneck.advice))
    if summary.gpu_hours:
        lines.append(_line("GPU hours", f"{summary.gpu_hours:,.3f}"))
    if summary.cost is not None:
        lines.append(_line("cost", money(summary.cost)))
    if summary.engine_restarts:
        lines.append(_line("restarts", f"{summary.engine_restarts:,}"))
    for replica in summary.replicas[:_MAX_REPLICAS]:
        work = f"{replica.in_flight:,} in flight, {replica.records:,} done"
        lines.append(_line("replica", f"{replica.id} on {replica.node}: {replica.state}, {work}"))
    if len(summary.replicas) > _MAX_REPLICAS:
        lines.append(_line("", f"and {len(summary.replicas) - _MAX_REPLICAS} more"))
    return lines


def _advice_lines(summary: "Summary", job_arguments: str) -> list[str]:
    """Says what went wrong or was cut short, and which command mends it."""
    lines = []
    for code, count in summary.errors.items():
        example = summary.error_examples[code]
        lines.append(f"{count:,} {code}, such as {_example_place(example)}:")
        lines.append(textwrap.indent(example.message, "  "))
        for remedy in advice.remedies(summary, code):
            lines.append(f"  Fix: {remedy.replace('JOB', job_arguments)}")
    for cause, remedy in advice.about_cuts(summary):
        lines.append(f"{cause}. To go further:")
        lines.append(f"  {remedy.replace('JOB', job_arguments)}")
    return lines + advice.about_loops(summary)


def _example_place(example: "ErrorExample") -> str:
    if example.sheet_row:
        place = f"row {example.sheet_row} of {example.source}"
    else:
        place = f"record {example.row + 1} of {example.source}"
    is_id_made_up = example.id.startswith(example.source)
    return place if is_id_made_up else f"{place} (id `{one_line(example.id)}`)"


def order_text(mode: str, saving: float | None, is_estimate: bool) -> str:
    if not saving:
        return _ORDERS[mode]
    share = f"about {saving:.0%}" if is_estimate else f"{saving:.0%}"
    if mode == "job":
        return f"{_ORDERS[mode]}, which leaves {share} less to compute than windows would"
    return f"{_ORDERS[mode]}; `optimize.order: job` would leave {share} less to compute"


def engines_text(engines: "list[WarmEngine]") -> str:
    if not engines:
        return "No engine is warm."
    rows = [["model", "type", "replicas", "GPUs", "process", "state"]]
    for engine in engines:
        if engine.until:
            state = f"idle, warm until {engine.until.astimezone():%Y-%m-%d %H:%M:%S}"
        elif engine.jobs:
            state = f"running {', '.join(engine.jobs)}"
        else:
            state = "in use"
        numbers = [str(engine.replicas), f"{engine.gpus:g}", str(engine.owner_pid)]
        rows.append([engine.model, engine.type, *numbers, state])
    return "\n".join(table(rows, str.ljust))


def plain(text: str) -> str:
    """Escapes control characters, so that users' text cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str]) -> list[str]:
    """Returns a line for each row. The first column is aligned left, and the rest by `align`."""
    escaped_rows = []
    for row in rows:
        escaped_rows.append([plain(one_line(cell)) for cell in row])
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for first, *others in escaped_rows:
        cells = [first.ljust(widths[0]), *map(align, others, widths[1:])]
        lines.append("  ".join(cells).rstrip())
    return lines


def confusion_table(corner: str, confusion: dict[str, dict[str, int]]) -> list[str]:
    """Returns the lines of a table of counts. Every row of `confusion` has the same keys."""
    first_row = next(iter(confusion.values()))
    rows = [[corner, *first_row]]
    for label, counts in confusion.items():
        rows.append([label, *(f"{count:,}" for count in counts.values())])
    return table(rows, str.rjust)


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.2g}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"
