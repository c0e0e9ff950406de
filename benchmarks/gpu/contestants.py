"""Runs one contestant as a process of its own, and reads its answers and the device's steps.

As a program, this is that process: `python -m benchmarks.gpu.contestants NAME IN OUT SETTINGS`.
"""

import atexit
import json
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import batchgen
from benchmarks import measure
from benchmarks.gpu import direct_feed, peers
from benchmarks.gpu.settings import with_sharing
from benchmarks.order import ordering_seconds
from tests.support.jobs import job_file

OURS, YARDSTICK = "batchgen", "direct feed"
PEERS = ("LLM", "run_batch", "ray.data.llm")
_PROGRAMS = {"LLM": peers.bare_llm, "ray.data.llm": peers.ray_data_llm, YARDSTICK: direct_feed.run}


@dataclass(frozen=True)
class Score:
    rate: float  # records a second, from the device's first step to its last, plus any ordering
    tokens_per_step: float
    busy: float  # the share of that time in which the simulated device worked
    first_step_s: float
    last_step_s: float
    generated: int  # tokens, whether or not they are in an answer
    computed_twice: int
    answers: peers.Answers


def run(
    name: str,
    source: Path,
    folder: Path,
    settings: dict[str, Any],
    devices: int,
    request: dict[str, Any],
) -> Score:
    """`settings` are vLLM's arguments, which name the step log. The rest is for batchgen."""
    folder.mkdir(exist_ok=True)
    ours = partial(_batchgen, devices, request)
    runner = {OURS: ours, "run_batch": _run_batch}.get(name, _program)
    began, answers = runner(name, source, folder, settings)
    with open(settings["additional_config"]["step_log"]) as log:
        starts, lengths, tokens, made, again = zip(*sorted(map(json.loads, log)), strict=True)
    span = starts[-1] + lengths[-1] - starts[0]
    per_step = sum(tokens) / len(tokens)
    # The ordering counts in full, though it runs while the engine starts.
    rate = len(answers) / (span + (ordering_seconds(folder / "out") if name == OURS else 0))
    first = starts[0] - began
    busy = sum(lengths) / span / (devices if name == OURS else 1)
    return Score(rate, per_step, busy, first, first + span, sum(made), sum(again), answers)


def _batchgen(
    devices: int,
    request: dict[str, Any],
    _: str,
    source: Path,
    folder: Path,
    settings: dict[str, Any],
) -> tuple[float, peers.Answers]:
    arguments = dict(settings)
    model = arguments.pop("model")
    written = partial(job_file, folder, input=str(source), model=model, request=request)
    size = arguments["additional_config"].get("simulated_model")
    job = written(engine={"args": arguments} | ({"replicas": devices} if devices > 1 else {}))
    if size and devices == 1:
        written(engine=with_sharing(batchgen.load_job(job), size))
    began = (done := measure.submit(job)).began
    if again := done.summary["recomputed_tokens"]:
        print(f"  its summary counts {again:,} tokens computed twice", file=sys.stderr)
    rows = batchgen.read_results(job).to_table(["id", "text", "embedding", "score"])
    found = rows["text"].to_pylist()
    if not rows["embedding"].null_count:
        found = [peers.vector_digest(vector.values) for vector in rows["embedding"]]
    elif rows["text"].null_count and not rows["score"].null_count:
        found = [peers.vector_digest([score]) for score in rows["score"].to_pylist()]
    return began, dict(zip(rows["id"].to_pylist(), found, strict=True))


def _run_batch(
    _: str, source: Path, folder: Path, settings: dict[str, Any]
) -> tuple[float, peers.Answers]:
    files = ("-i", source, "-o", folder / "answers")
    flags = [*measure.vllm_flags(settings), "--disable-log-stats"]
    began = measure.python("-m", "vllm.entrypoints.launchers.run_batch", *files, *flags).began
    answers = {}
    with (folder / "answers").open() as file:
        for line in map(json.loads, file):
            body = line["response"]["body"]
            pooled = body.get("data", [None])[0]
            answers[line["custom_id"]] = (
                peers.vector_digest(pooled.get("embedding") or [pooled["score"]])
                if pooled
                else body["choices"][0]["message"]["content"]
            )
    return began, answers


def _program(
    name: str, source: Path, folder: Path, settings: dict[str, Any]
) -> tuple[float, peers.Answers]:
    run = measure.python("-m", __name__, name, source, folder / "answers", json.dumps(settings))
    return run.began, json.loads((folder / "answers").read_text())


if __name__ == "__main__":
    name, source, destination, settings = sys.argv[1:]
    with open(source) as file:
        lines = [json.loads(line) for line in file]
    Path(destination).write_text(json.dumps(_PROGRAMS[name](lines, json.loads(settings))))
    # vLLM's threads sometimes abort the interpreter as it takes itself apart.
    atexit._run_exitfuncs()
    os._exit(0)
