"""Runs batchgen, its peers and the direct feed on each kind of work, and prints the medians."""

import math
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import engine
from benchmarks.gpu import contestants, settings, works
from benchmarks.gpu.contestants import OURS, PEERS, Score
from tests.support.jobs import write_jsonl

_MEASURES = ("rate", "tokens_per_step", "busy", "generated", "computed_twice")
_TIMES = ("first_step_s", "last_step_s")


@dataclass(frozen=True)
class Options:
    simulated: bool
    chat_model: str
    embedding_model: str
    reranker: str
    inputs: Path | None
    records: int | None
    runs: int
    against: Sequence[str]
    far_behind: float
    devices: int
    keep_steps: Path | None


def compare(folder: Path, names: Sequence[str], options: Options) -> None:
    agreed = [_compare_work(folder, name, options) for name in names]
    if not all(agreed):
        sys.exit("The answers do not agree.")


def _compare_work(folder: Path, name: str, options: Options) -> bool:
    work = works.WORKS[name]
    encoders = {"embed": options.embedding_model, "rerank": options.reranker}
    model = encoders.get(work.input, options.chat_model)
    rivals = [who for who in options.against if work.rivals is None or who in work.rivals]
    lines = works.requests(work, model, options.inputs)[: options.records or work.records]
    write_jsonl(source := folder / "in.jsonl", lines)
    shutil.rmtree(files := folder / "files", ignore_errors=True)
    own = lines
    if work.request:  # a batch line says for itself what it asks, so these are plain records
        own = [{"id": line["custom_id"], "messages": line["body"]["messages"]} for line in lines]
    size = math.ceil(len(lines) / work.files)
    for start in range(0, len(lines), size):
        write_jsonl(files / f"{start:09}.jsonl", own[start : start + size])
    device = f"SIMULATED {work.size} model on a SIMULATED H100" if options.simulated else model
    print(f"\n{name}: {len(lines):,} records, {device}", flush=True)
    scores: dict[str, list[Score]] = {who: [] for who in (OURS, *rivals)}
    # They take turns, so that a slow spell of the machine falls on all alike.
    for turn in range(options.runs):
        for who, found in scores.items():
            if not (turn and _is_far_behind(who, scores, options.far_behind)):
                place = folder / "run"
                arguments = _arguments(work, model, place / "steps", options.simulated)
                given = files if who == OURS else source
                score = contestants.run(who, given, place, arguments, options.devices, work.request)
                found.append(score)
                if options.keep_steps:
                    options.keep_steps.mkdir(parents=True, exist_ok=True)
                    kept = f"{name}-{who.replace(' ', '-')}-{turn + 1}.jsonl"
                    shutil.copy(place / "steps", options.keep_steps / kept)
                shutil.rmtree(place)
                print(f"  run {turn + 1}, {who}: {found[-1].rate:,.0f}/s", file=sys.stderr)
    return _report(scores, options.simulated)


def _arguments(work: works.Work, model: str, log: Path, simulated: bool) -> dict[str, Any]:
    ending = {"median_answer": work.median_answer}
    device = settings.simulated_arguments(work.size, log, **ending) if simulated else {}
    arguments = {"model": model} | (device or settings.real_arguments(log))
    if work.input not in ("embed", "rerank"):
        arguments["max_model_len"] = 4096
    if "response_format" in work.params:
        # The simulated model would otherwise fill its JSON with white space.
        grammar = {"backend": "xgrammar", "disable_any_whitespace": True}
        arguments["structured_outputs_config"] = grammar
    return arguments


def _is_far_behind(who: str, scores: dict[str, list[Score]], share: float) -> bool:
    """A peer that cannot be the fastest one is not run again. Bare `LLM` always is."""
    best = max((scores[peer][0].rate for peer in PEERS if peer in scores), default=0)
    return who in PEERS and who != "LLM" and scores[who][0].rate < share * best


def _report(scores: dict[str, list[Score]], simulated: bool) -> bool:
    medians = {
        who: [
            statistics.median(getattr(score, key) for score in found) for key in _MEASURES + _TIMES
        ]
        for who, found in scores.items()
    }
    ours = medians[OURS][0]
    print(
        f"{'':14}{'runs':>5}{'records/s':>11}{'batchgen is':>13}{'tokens/step':>13}"
        f"{'device busy':>13}{'first step':>12}{'last step':>12}{'same answers':>14}"
        f"{'generated':>12}{'computed twice':>16}"
    )
    agreed, label = True, " (simulated)" if simulated else ""
    for who, (rate, tokens, busy, made, again, first_step, last_step) in medians.items():
        same = min(_agreement(scores[OURS][0], score, simulated) for score in scores[who])
        agreed &= same >= (1 if simulated else engine.MIN_AGREEMENT)
        print(
            f"{who:14}{len(scores[who]):5}{rate:11,.1f}{ours / rate:12.2f}x{tokens:13,.0f}"
            f"{f'{busy:.0%}' if simulated else '':>13}{first_step:10.1f} s{last_step:10.1f} s"
            f"{same:14.2%}{made:12,.0f}{again:16,.0f}{label}"
        )
    if peers := [who for who in PEERS if who in medians]:
        best = max(peers, key=lambda who: medians[who][0])
        print(f"Against the fastest peer, {best}: {ours / medians[best][0]:.2f}x{label}")
    if "LLM" in medians:
        ratio = medians[OURS][-2] / medians["LLM"][-2]
        print(f"Time to the first step, against LLM: {ratio:.2f}x{label}", flush=True)
    return agreed


def _agreement(ours: Score, theirs: Score, exact: bool) -> float:
    chars = None if exact else engine.COMPARED_CHARS
    same = sum(
        id_ in theirs.answers and theirs.answers[id_][:chars] == answer[:chars]
        for id_, answer in ours.answers.items()
    )
    return same / len(theirs.answers | ours.answers)
