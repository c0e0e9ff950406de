"""Words what the commands print for a person."""

import json
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchgen.cli.invocation import Invocation
from batchgen.results import advice

if TYPE_CHECKING:
    from batchgen.launch.warm import WarmEngine
    from batchgen.planning.report import PlanReport, Spot
    from batchgen.results.summary import Summary

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKS = {"ok": "ok     ", "warning": "WARNING", "error": "ERROR  "}
_MAX_REPLICAS = 16
_PROMPT_KEYS = ("text_1", "text_2", "query", "prompt", "continuation", "input")
_ORDERS = {"job": "across the whole job", "window": "within windows", "none": "as in the input"}
_CAUSES = {
    "engine": "the engine",
    "host_cpu": "the host's CPU",
    "reading": "reading the input",
    "storage": "storage",
    "program": "the program, or its turns",
}


def plain(text: str) -> str:
    """Users' text must not drive the terminal."""
    return _CONTROL.sub(lambda char: char[0].encode("unicode_escape").decode(), text)


def result_text(command: str, result: dict[str, Any], typed: Invocation) -> str:
    from batchgen.planning.report import PlanReport
    from batchgen.results.summary import Summary

    if command == "plan":
        return plain(_plan_text(PlanReport.model_validate(result)))
    if command == "preview":
        return plain("\n\n".join(map(_preview_text, result["records"])))
    if command == "doctor":
        return plain("\n".join(map(_finding_text, result["findings"])))
    if "records" not in result:
        return plain(f"Started. Follow it with: batchgen wait {typed.to_look}")
    return summary_text(Summary.model_validate(result | {"error": None}), typed)


def status_text(summary: "Summary", where: tuple[str, ...], overrides: tuple[str, ...]) -> str:
    from batchgen.chain.status import ChainSummary, NotBegun

    if not isinstance(summary, ChainSummary):
        return summary_text(summary, Invocation(where[0], overrides))
    lines = [
        f"{step.name}: not begun"
        if isinstance(step, NotBegun)
        else summary_text(step, Invocation(one, overrides))
        for step, one in zip(summary.steps, where, strict=True)
    ]
    code = "" if summary.exit_code is None else f", with exit code {summary.exit_code}"
    lines.append(f"The chain: {summary.state.replace('_', ' ')}{code}")
    said = "\n".join(lines)
    lines += [f"Warning: {words}" for words in summary.warnings if plain(words) not in said]
    return plain("\n".join([*lines, *filter(None, [summary.error])]))


def progress_line(summary: "Summary") -> str:
    records, timings = summary.records, summary.timings
    more = "" if summary.input_fully_read else "+"
    words = [f"{records.total - records.pending:,}/{records.total:,}{more} records"]
    if summary.rounds and summary.rounds[-1].pending:
        words.append(f"{summary.rounds[-1].pending:,} to retry")
    if records.invalid + records.failed:
        words.append(f"{records.invalid + records.failed:,} not ok")
    if timings.records_per_s:
        words.append(f"{timings.records_per_s:,.1f} records/s")
    if timings.tokens_per_s:
        words.append(f"{timings.tokens_per_s:,.0f} tokens/s")
    if timings.time_left_s is not None:
        words.append(f"{_duration(timings.time_left_s)} left")
    if stage := summary.ordering and summary.ordering.stage:
        left = "" if stage.time_left_s is None else f", {_duration(stage.time_left_s)} left"
        words.append(f"ordering the job ({stage.name}, {stage.share_done:.0%}{left})")
    if summary.activity not in (None, "running"):
        words.append(str(summary.activity))
    if summary.trouble:
        words.append(summary.trouble)
    return plain(", ".join(words))


def summary_text(summary: "Summary", typed: Invocation | None = None) -> str:
    typed = typed or Invocation()
    job = replace(typed, address=typed.address or summary.address).to_run
    records, tokens = summary.records, summary.tokens
    state = summary.state.replace("_", " ")
    lines = [f"{summary.name}: {state}, after {_duration(summary.timings.elapsed_s)}"]

    def line(label: str, value: str) -> None:
        lines.append(f"  {label:<10}{value}")

    if summary.state == "running":
        line("progress", progress_line(summary))
    counts = {
        name: getattr(records, name) for name in ("invalid", "failed", "pending", "deduplicated")
    }
    others = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    line("records", f"{records.ok:,} of {records.total:,} ok{others}")
    remarks = {
        "records of the changed input kept their answers": summary.kept_answers,
        "rows repeat another's id": records.repeated_ids,
        "input records have an empty list, and so no row": records.without_items,
        "files were skipped as hidden or not data": summary.skipped_files,
    }
    for remark in (f"{count:,} {words}" for words, count in remarks.items() if count):
        line("", remark)
    if summary.state == "interrupted" and records.pending and summary.timings.last_answer_at:
        line("", "pending includes answers saved in the journal; those are not run again")
    if tokens.prompt:
        cached = f"{summary.cache_hit_rate or 0:.0%} from the cache"
        line("tokens", f"{tokens.prompt:,} prompt ({cached}), {tokens.completion:,} completion")
    if whole := summary.spent.prompt_tokens + summary.spent.completion_tokens:
        guessed = summary.spent.estimated_tokens
        line(
            "spent",
            f"{whole:,} tokens over all tries" + f", {guessed:,} by estimate" * (guessed > 0),
        )
    if summary.recomputed_tokens:
        line("", f"{summary.recomputed_tokens:,} tokens were computed twice, as the cache was full")
    if order := summary.ordering:
        line("order", _order_text(order.mode, order.saving, order.is_estimate))
    if (paths := summary.paths) and paths.direct + paths.serving:
        line("path", f"{paths.direct:,} direct, {paths.serving:,} through vLLM's serving code")
    if limit := summary.bottleneck:
        line("limit", f"{_CAUSES[limit.cause]}, {limit.share:.0%} of the time")
        line("", limit.advice)
    if summary.gpu_hours:
        line("GPU hours", f"{summary.gpu_hours:,.3f}")
    if summary.cost is not None:
        line("cost", money(summary.cost))
    if summary.engine_restarts:
        line("restarts", f"{summary.engine_restarts:,}")
    for replica in summary.replicas[:_MAX_REPLICAS]:
        work = f"{replica.in_flight:,} in flight, {replica.records:,} done"
        line("replica", f"{replica.id} on {replica.node}: {replica.state}, {work}")
    if len(summary.replicas) > _MAX_REPLICAS:
        line("", f"and {len(summary.replicas) - _MAX_REPLICAS} more")
    line("results", f"{summary.output}/results/")
    for code, count in summary.errors.items():
        example = summary.error_examples[code]
        lines.append(f"{count:,} {code}, such as row {example.row} of {example.source}:")
        lines.append(textwrap.indent(example.message, "  "))
        lines += [f"  Fix: {fix.replace('JOB', job)}" for fix in advice.remedies(summary, code)]
    for cause, fix in advice.about_cuts(summary):
        lines += [f"{cause}. To go further:", f"  {fix.replace('JOB', job)}"]
    lines += advice.about_loops(summary)
    lines += [f"Warning: {warning}" for warning in summary.warnings]
    return plain("\n".join([*lines, *filter(None, [summary.error])]))


def engines_text(engines: "list[WarmEngine]") -> str:
    rows = [["model", "type", "replicas", "GPUs", "process", "state"]]
    for one in engines:
        if one.until:
            state = f"idle, warm until {one.until.astimezone():%Y-%m-%d %H:%M:%S}"
        else:
            state = f"running {', '.join(one.jobs)}" if one.jobs else "in use"
        counts = str(one.replicas), f"{one.gpus:g}", str(one.owner_pid)
        rows.append([one.model, one.type, *counts, state])
    return "\n".join(table(rows, str.ljust)) if engines else "No engine is warm."


def table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str]) -> list[str]:
    cells = [[plain(one_line(cell)) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "  ".join([row[0].ljust(first), *map(align, row[1:], widths)]).rstrip() for row in cells
    ]


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _order_text(mode: str, saving: float | None, is_estimate: bool) -> str:
    if not saving:
        return _ORDERS[mode]
    share = f"{'about ' * is_estimate}{saving:.0%}"
    if mode == "job":
        return f"{_ORDERS[mode]}, which leaves {share} less to compute than windows would"
    return f"{_ORDERS[mode]}; `optimize.order: job` would leave {share} less to compute"


def _plan_text(report: "PlanReport") -> str:
    lines = []

    def line(label: str, value: str, spots: "list[Spot] | None" = None) -> None:
        lines.append(f"{label:<20}{value}")
        lines.extend(f"  {spot.source}:{spot.line}: {spot.message}" for spot in spots or ())

    line("Files", f"{report.files:,}")
    line("Records", f"{report.records:,}")
    codes = ", ".join(f"{count:,} {code}" for code, count in report.errors.items())
    line(
        "Invalid", f"{report.invalid:,}" + (f" ({codes})" if codes else ""), report.invalid_examples
    )
    line("Duplicate ids", f"{report.duplicate_ids:,}")
    lines += [f"  {s.source}:{s.line}: `{s.id}`, {s.message}" for s in report.duplicate_id_examples]
    line("Identical requests", f"{report.identical_requests:,}")
    line("Order", _order_text(report.order, report.order_saving, is_estimate=True))
    if report.prompt_tokens is not None:
        line(
            "Prompt tokens", f"{report.prompt_tokens:,} (longest prompt: {report.longest_prompt:,})"
        )
        peak = max((bucket.records for bucket in report.prompt_lengths), default=1)
        for bucket in report.prompt_lengths:
            bar = "█" * -(-30 * bucket.records // peak)
            lines.append(f"  {f'{bucket.low:,}-{bucket.high:,}':>15}   {bar} {bucket.records:,}")
        line("Shared prefixes", f"{report.prefix_saving or 0:.0%} of prompt tokens can be saved")
    if report.too_long is not None:
        over = f"{report.too_long:,} over the limit of {report.max_model_len:,} tokens"
        line("Too long", over, report.too_long_examples)
    if report.most_tokens is not None:
        cost = "" if report.most_cost is None else f", costing {money(report.most_cost)}"
        line("At most", f"{report.most_tokens:,} tokens{cost}, at one try for each record")
    if report.suggested_max_model_len:
        line("Suggested", f"engine.args.max_model_len: {report.suggested_max_model_len}")
    lines += [f"Cannot be read to its end: {problem}" for problem in report.unreadable]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in report.warnings)])


def _preview_text(row: dict[str, Any]) -> str:
    request = dict(row["request"] or {})
    turns = [(turn["role"], turn["content"]) for turn in request.pop("messages", ())]
    turns += [(key, request.pop(key)) for key in _PROMPT_KEYS if key in request]
    if url := request.pop("file_url", None):
        turns.append(("recording", url[:200]))
    if "record" in request:  # a program's
        said = json.loads(row["response"] or "{}").get("messages", ())
        turns = [("record", request.pop("record"))]
        turns += [(turn["role"], turn["content"] or turn.get("tool_calls")) for turn in said]
    turns += [("parameters", request)] if request else []
    turns += [("reasoning", row["reasoning"])] if row["reasoning"] else []
    if row["embedding"]:
        first = ", ".join(f"{value:.4f}" for value in row["embedding"][:4])
        turns.append(("embedding", f"[{first}, ...] of {len(row['embedding'])} values"))
    elif row["probabilities"]:
        shares = (f"{one['probability']:7.2%}  {one['label']}" for one in row["probabilities"])
        turns += [("answer", row["text"]), ("probabilities", "\n".join(shares))]
    elif row["score"] is not None:
        turns.append(("score", f"{row['score']:.6g}"))
    elif row["response"]:
        label = ", ".join(filter(None, ["answer", row["finish_reason"]]))
        turns.append((label, row["text"] or row["response"]))
    if row["error_code"]:
        turns.append((f"{row['status']}, {row['error_code']}", row["error_message"]))
    lines = [f"=== {row['id']}"]
    for label, value in turns:
        lines += [
            f"[{label}]",
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        ]
    return "\n".join(lines)


def _finding_text(finding: dict[str, Any]) -> str:
    message = finding["message"].replace("\n", "\n" + " " * 23)
    return f"{_MARKS[finding['level']]} {finding['check']:<14} {message}"


def money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.2g}"


def _duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minute} min"
    return f"{minute} min {second} s" if minute else f"{second} s"
