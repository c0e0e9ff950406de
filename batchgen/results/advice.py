"""Says what to do about each error code, and about answers that were cut. JOB is the job file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from batchgen.spec.engine_types import engine_type

if TYPE_CHECKING:
    from batchgen.results.summary import Summary

_PROGRAM_TIMEOUT = (
    "mend the program, or raise request.program_timeout_s or engine.request_timeout_s, "
    "then: batchgen retry JOB"
)
# A batch of the service has no job file, so nothing can retry it.
_NEW_BATCH = "send those requests again, in a new batch"
_USUAL_MAX_TOKENS = 1024
# Shorter answers than this are not suspected of repeating themselves.
_MIN_LOOP_TOKENS = 100
_STOP_LOOPS = "  repetition_detection: {min_pattern_size: 2, max_pattern_size: 20, min_count: 5}"
_REMEDIES = {
    "parse_error": "mend the input, then: batchgen submit JOB --sync-input",
    "missing_field": "fill in the field, then: batchgen submit JOB --sync-input",
    "empty_prompt": "fill in what is blank, then: batchgen submit JOB --sync-input",
    "bad_request": "mend them and --sync-input, or: batchgen retry JOB --invalid --param K=V",
    "server_error": "batchgen retry JOB",
    "rate_limited": "lower engine.max_concurrency, then: batchgen retry JOB",
    "timeout": "raise engine.request_timeout_s, then: batchgen retry JOB",
    "engine_crash": "give the engine more memory, then: batchgen retry JOB",
    "program_error": "mend the program, then: batchgen retry JOB",
    "bad_output": "change the prompt or schema in a new output.path, or sample other answers: "
    "batchgen retry JOB --param temperature=0.7",
}


def remedies(summary: Summary, code: str) -> list[str]:
    if summary.is_served:
        return [_NEW_BATCH]
    if code == "timeout" and summary.has_program:
        return [_PROGRAM_TIMEOUT]
    if code == "context_length":
        return [f"{_more_context(summary)} --invalid"]
    if code == "program_error":
        return [_REMEDIES[code], "or, for other replies: batchgen retry JOB --fresh"]
    if code != "bad_output":
        return [_REMEDIES[code]]
    cuts = summary.cuts
    not_cut = summary.errors[code] - cuts.failed_by_limit - cuts.failed_by_context
    fixes = []
    if cuts.failed_by_limit:
        fixes.append(f"batchgen retry JOB {_more_tokens(summary)}")
    if cuts.failed_by_context:
        fixes.append(_more_context(summary))
    if not_cut:
        fixes.append(_REMEDIES[code])
    return fixes


def about_cuts(summary: Summary) -> list[tuple[str, str]]:
    """Returns each cause of cut answers that are `ok`, with the way to get longer ones."""
    causes = []
    if by_limit := summary.records.truncated - summary.cuts.by_context:
        command = f"batchgen retry JOB --truncated {_more_tokens(summary)}"
        causes.append((f"{by_limit:,} cut at max_tokens", command))
    if by_context := summary.cuts.by_context:
        cause = f"{by_context:,} cut by the context or the server's own limit"
        causes.append((cause, f"{_more_context(summary)} --truncated"))
    if summary.is_served:
        return [(cause, f"leave more room for answers, and {_NEW_BATCH}") for cause, _ in causes]
    return causes


def about_loops(summary: Summary) -> list[str]:
    """Says what the answers that ran to `max_tokens` cost."""
    cut_tokens = summary.cuts.tokens
    if not cut_tokens:
        return []
    all_tokens = summary.tokens.prompt + summary.tokens.completion
    share = cut_tokens / max(cut_tokens, all_tokens)
    lines = [f"Answers that ran to max_tokens took {share:.0%} of all tokens."]
    if summary.cuts.longest >= _MIN_LOOP_TOKENS:
        lines += ["If they repeat themselves, vLLM can stop them. In request.params:", _STOP_LOOPS]
    return lines


def _more_context(summary: Summary) -> str:
    """Where the context's length is set depends on the engine that answered last."""
    engine = summary.engines[-1] if summary.engines else {}
    if "engine.type" not in engine:
        return "raise vLLM's max_model_len or the server's own limit, then: batchgen retry JOB"
    traits = engine_type(engine["engine.type"])
    if traits.speaks_vllm:
        return "raise engine.args.max_model_len, then: batchgen retry JOB"
    if "engine.command" in engine:  # a changed command might serve another model
        return "raise the context's length in engine.command, then: batchgen retry JOB --same-model"
    if traits.calls_server:
        return "restart the server with a longer context, then: batchgen retry JOB"
    return "give the engine a longer context, then: batchgen retry JOB"


def _more_tokens(summary: Summary) -> str:
    longest = summary.cuts.longest
    max_tokens = 2 * longest if longest else _USUAL_MAX_TOKENS
    return f"--param max_tokens={max_tokens}"
