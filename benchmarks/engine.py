"""batchgen and its peers on the same vLLM, with the same settings and input."""

import json
import sys
from dataclasses import dataclass

from batchgen.engines.vllm import settings as vllm_settings
from benchmarks import measure
from tests.support.jobs import job_file, rows_of, write_jsonl

OTHERS = ("batchgen, 8 files", "run_batch", "ray.data.llm", "LLM.chat")
# Batching changes rounding, and one flipped token changes the rest of an answer. So
# answers are compared by their start, and one beside the wrong id would still stand out.
COMPARED_CHARS = 20
MIN_AGREEMENT = 0.8


@dataclass
class Score:
    whole_s: float
    generating_s: float
    texts: dict
    note: str = ""


def compare(folder, workload, model, kv_cache_bytes, others):
    on_cpu = vllm_settings.installed_version().endswith("+cpu")
    dtype = vllm_settings.cpu_dtype() if on_cpu else "bfloat16"
    settings = {
        "dtype": dtype,
        "enforce_eager": True,
        "max_model_len": 2560,
        "kv_cache_memory_bytes": kv_cache_bytes or (192 << 20) * (2 if dtype == "float32" else 1),
    }
    with workload.open() as file:
        lines = [json.loads(line) for line in file]
    for line in lines:
        line["body"]["model"] = model
    print(f"{workload.name}: {len(lines)} requests, {model}, {settings}")
    print(
        f"{'':20}{'whole':>9}{'ratio':>7}{'generating':>12}{'ratio':>7}"
        f"{'same':>6}{'same start':>12}"
    )
    ours, agreed = None, True
    for number, name in enumerate(("batchgen", *others)):
        score = _run(name, folder / str(number), lines, {"model": model} | settings)
        ours = ours or score
        same, start = (
            sum(score.texts[id_][:chars] == text[:chars] for id_, text in ours.texts.items())
            / len(lines)
            for chars in (None, COMPARED_CHARS)
        )
        agreed &= start >= MIN_AGREEMENT
        print(
            f"{name:20}{score.whole_s:7.1f} s{score.whole_s / ours.whole_s:7.2f}"
            f"{score.generating_s:10.1f} s{score.generating_s / ours.generating_s:7.2f}"
            f"{same:6.0%}{start:12.0%}  {score.note}",
            flush=True,
        )
    if not agreed:
        sys.exit("The answers do not agree.")


def _run(name, folder, lines, settings):
    shards = 8 if name.endswith("8 files") else 1
    for shard in range(shards):
        write_jsonl(folder / "in" / f"{shard}.jsonl", lines[shard::shards])
    source, destination = folder / "in" / "0.jsonl", folder / "answers"
    if name.startswith("batchgen"):
        model = settings.pop("model")
        job = job_file(folder, model=model, engine={"replicas": 1, "args": settings})
        run = measure.submit(job)
        span = run.time_of("last_answer_at") - run.time_of("first_request_at")
        texts = {row["id"]: row["text"] for row in rows_of(job)}
        return Score(run.seconds, span, texts, f"{run.summary['cache_hit_rate']:.1%} cached")
    if name != "run_batch":
        run = measure.python(
            "-m", "benchmarks.peers", name, source, destination, json.dumps(settings)
        )
        return Score(run.seconds, *json.loads(destination.read_text()))
    flags = measure.vllm_flags(settings)
    run = measure.python(
        "-m", "vllm.entrypoints.launchers.run_batch", "-i", source, "-o", destination, *flags
    )
    began, ended = (
        next(at for at, line in run.log if mark in line)
        for mark in (f"| 0/{len(lines)} ", f"| {len(lines)}/{len(lines)} ")
    )
    with destination.open() as file:
        answers = [json.loads(line) for line in file]
    texts = {
        a["custom_id"]: a["response"]["body"]["choices"][0]["message"]["content"] for a in answers
    }
    return Score(run.seconds, ended - began, texts)
