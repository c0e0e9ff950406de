"""Words the outcome of `submit`, `retry`, `plan`, `preview` and `doctor` for a person."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchgen.cli.invocation import Invocation
from batchgen.cli.text import money, order_text, plain, summary_text
from batchgen.planning.report import CascadePlan, PlanReport, Spot, place_text
from batchgen.results.summary import Summary

_LEVEL_LABELS = {"ok": "ok     ", "warning": "WARNING", "error": "ERROR  "}
_PROMPT_KEYS = ("text_1", "text_2", "query", "prompt", "continuation", "input")
_MAX_BAR_WIDTH = 30
_MAX_URL_CHARS = 200  # a `data:` URL holds the whole recording
_MAX_EMBEDDING_VALUES = 4


def result_text(
    command: str, result: dict[str, Any], invocation: Invocation, shown: str = ""
) -> str:
    """A summary leaves out the warnings that were `shown` while the job ran."""
    if command == "plan":
        return plain(_plan_text(PlanReport.model_validate(result)))
    if command == "preview":
        return plain("\n\n".join(map(_preview_text, result["records"])))
    if command == "doctor":
        return plain("\n".join(map(_finding_text, result["findings"])))
    is_detached = "records" not in result
    if is_detached:
        return plain(f"Started. Follow it with: batchgen wait {invocation.status_arguments}")
    # The caller prints the error, on standard error.
    summary = Summary.model_validate(result | {"error": None})
    summary.warnings = [
        warning for warning in summary.warnings if f"Warning: {plain(warning)}" not in shown
    ]
    return summary_text(summary, invocation)


def _plan_text(report: PlanReport) -> str:
    lines = [*_plan_record_lines(report), *_plan_token_lines(report)]
    lines += [f"Cannot be read to its end: {problem}" for problem in report.unreadable]
    lines += [f"Warning: {warning}" for warning in report.warnings]
    return "\n".join(lines)


def _plan_record_lines(report: PlanReport) -> list[str]:
    invalid = f"{report.invalid:,}"
    if report.errors:
        by_code = ", ".join(f"{count:,} {code}" for code, count in report.errors.items())
        invalid += f" ({by_code})"
    lines = [
        _plan_line("Files", f"{report.files:,}"),
        _plan_line("Records", f"{report.records:,}"),
        _plan_line("Invalid", invalid),
        *_example_lines(report.invalid_examples),
        _plan_line("Duplicate ids", f"{report.duplicate_ids:,}"),
    ]
    for spot in report.duplicate_id_examples:
        lines.append(f"  {place_text(spot.source, spot.line)}: `{spot.id}`, {spot.message}")
    lines.append(_plan_line("Identical requests", f"{report.identical_requests:,}"))
    order = order_text(report.order, report.order_saving, is_estimate=True)
    lines.append(_plan_line("Order", order))
    if report.cascade:
        lines += _plan_cascade_lines(report.cascade)
    return lines


def _plan_cascade_lines(cascade: CascadePlan) -> list[str]:
    if not cascade.sampled:
        verdict = f"{cascade.records:,} records are too few to gain, so the main model answers all"
        return [_plan_line("Cascade", verdict)]
    return [
        _plan_line("Cascade", f"{cascade.model} reads {cascade.records:,} records"),
        _plan_line("", f"The main model answers about {cascade.sampled:,}, and those in doubt"),
    ]


def _plan_token_lines(report: PlanReport) -> list[str]:
    lines = []
    if report.prompt_tokens is not None:
        tokens = f"{report.prompt_tokens:,} (longest prompt: {report.longest_prompt:,})"
        lines.append(_plan_line("Prompt tokens", tokens))
        lines += _histogram_lines(report)
        saving = f"{report.prefix_saving or 0:.0%} of prompt tokens can be saved"
        lines.append(_plan_line("Shared prefixes", saving))
    if report.too_long is not None:
        too_long = f"{report.too_long:,} over the limit of {report.max_model_len:,} tokens"
        lines.append(_plan_line("Too long", too_long))
        lines += _example_lines(report.too_long_examples)
    if report.most_tokens is not None:
        ceiling = f"{report.most_tokens:,} tokens"
        if report.most_cost is not None:
            ceiling += f", costing {money(report.most_cost)}"
        lines.append(_plan_line("At most", f"{ceiling}, at one try for each record"))
    if report.suggested_max_model_len:
        lines.append(_plan_line("Suggested", _suggested_context(report)))
    return lines


def _suggested_context(report: PlanReport) -> str:
    length = report.suggested_max_model_len
    if report.calls_server:
        return f"a context of {length:,} tokens for each request. Check the server's own limit"
    return f"engine.args.max_model_len: {length}"


def _histogram_lines(report: PlanReport) -> list[str]:
    peak = max((bucket.records for bucket in report.prompt_lengths), default=1)
    lines = []
    for bucket in report.prompt_lengths:
        lengths = f"{bucket.low:,}-{bucket.high:,}"
        bar = "█" * math.ceil(_MAX_BAR_WIDTH * bucket.records / peak)
        lines.append(f"  {lengths:>15}   {bar} {bucket.records:,}")
    return lines


def _plan_line(label: str, value: str) -> str:
    return f"{label:<20}{value}"


def _example_lines(spots: Sequence[Spot]) -> list[str]:
    return [f"  {place_text(spot.source, spot.line)}: {spot.message}" for spot in spots]


class _Section(NamedTuple):
    """Holds one labelled part of a previewed record."""

    label: str
    value: Any


def _preview_text(row: dict[str, Any]) -> str:
    lines = [f"=== {row['id']}"]
    for label, value in [*_request_sections(row), *_answer_sections(row)]:
        lines.append(f"[{label}]")
        lines.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return "\n".join(lines)


def _request_sections(row: dict[str, Any]) -> list[_Section]:
    """Each section takes its key out of the request. What remains are the parameters."""
    request = dict(row["request"] or {})
    sections = [_Section(turn["role"], turn["content"]) for turn in request.pop("messages", ())]
    for key in _PROMPT_KEYS:
        if key in request:
            sections.append(_Section(key, request.pop(key)))
    if url := request.pop("file_url", None):
        sections.append(_Section("recording", url[:_MAX_URL_CHARS]))
    is_program = "record" in request
    if is_program:
        sections = [_Section("record", request.pop("record"))]
        response = json.loads(row["response"] or "{}")
        for turn in response.get("messages", ()):
            sections.append(_Section(turn["role"], turn["content"] or turn.get("tool_calls")))
    if request:
        sections.append(_Section("parameters", request))
    return sections


def _answer_sections(row: dict[str, Any]) -> list[_Section]:
    sections = []
    if row["reasoning"]:
        sections.append(_Section("reasoning", row["reasoning"]))
    if vector := row["embedding"]:
        start = ", ".join(f"{value:.4f}" for value in vector[:_MAX_EMBEDDING_VALUES])
        sections.append(_Section("embedding", f"[{start}, ...] of {len(vector)} values"))
    elif row["probabilities"]:
        lines = [f"{item['probability']:7.2%}  {item['label']}" for item in row["probabilities"]]
        sections.append(_Section("answer", row["text"]))
        sections.append(_Section("probabilities", "\n".join(lines)))
    elif row["score"] is not None:
        sections.append(_Section("score", f"{row['score']:.6g}"))
    elif row["response"]:
        label = f"answer, {row['finish_reason']}" if row["finish_reason"] else "answer"
        sections.append(_Section(label, row["text"] or row["response"]))
    if row["error_code"]:
        sections.append(_Section(f"{row['status']}, {row['error_code']}", row["error_message"]))
    return sections


def _finding_text(finding: dict[str, Any]) -> str:
    # A message's further lines begin where its first does.
    indent = " " * len(_finding_prefix("ok", ""))
    message: str = finding["message"].replace("\n", f"\n{indent}")
    return _finding_prefix(finding["level"], finding["check"]) + message


def _finding_prefix(level: str, check: str) -> str:
    return f"{_LEVEL_LABELS[level]} {check:<14} "
