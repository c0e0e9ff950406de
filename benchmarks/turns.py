"""Dialogues with a tool between their turns, against a loop over `LLM.chat`.

As a program, this is that loop: `python -m benchmarks.turns IN OUT SETTINGS PARAMS`.
"""

import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks import measure
from benchmarks.gpu import settings, works
from tests.support.jobs import job_file, rows_of, write_jsonl
from tests.support.offline import CHAT_MODEL

_TURNS, _WORDS, _ANSWER_TOKENS = 6, 92, 150


def compare(folder, dialogues, runs):
    source = _write(folder, dialogues, waits=(0.1, 2))
    # Whole words come back as the same tokens in the next prompt, as a real model's text does.
    allowed = list(works.common_words().values())[:64]
    params = {"temperature": 0, "max_tokens": _ANSWER_TOKENS, "allowed_token_ids": allowed}
    ratios = []
    for run in range(runs):
        logs = [folder / f"{who}-{run}" for who in ("ours", "loop")]
        ours, theirs = (
            settings.simulated_arguments("8B", log) | {"max_model_len": 4096} for log in logs
        )
        job = _job(folder, f"out-{run}", {"args": ours}, params)
        summary = measure.submit(job).summary
        given = json.dumps(theirs | {"model": CHAT_MODEL}), json.dumps(params)
        measure.python("-m", __name__, source, folder / "answers", *given)
        if [row["text"] for row in rows_of(job)] != json.loads((folder / "answers").read_text()):
            sys.exit("The answers do not agree.")
        (span, busy), (loop_span, loop_busy) = map(_span_and_busy, logs)
        ratios.append(loop_span / span)
        print(
            f"SIMULATED 8B, {dialogues:,} dialogues. batchgen: {span:.0f} s, {busy:.0%} busy, "
            f"{summary['cache_hit_rate']:.0%} of prompts cached. The loop: {loop_span:.0f} s, "
            f"{loop_busy:.0%} busy. Ratio: {ratios[-1]:.2f}",
            flush=True,
        )
    print(f"Median ratio: {statistics.median(ratios):.2f} (simulated)")


def memory(folder, dialogues):
    for count in (dialogues, 10 * dialogues):
        _write(folder, count, waits=(0, 0))
        job = _job(folder, f"out-{count}", {"type": "benchmarks.simulated:Instant"}, {})
        run = measure.submit(job, watch_memory=True)
        peaks = ", ".join(f"{k} {run.peaks[k] >> 20} MiB" for k in ("replica", "program", "driver"))
        print(f"{count:,} dialogues on an instant engine: {run.seconds:.0f} s, {peaks}", flush=True)


def _write(folder, dialogues, waits):
    dice, words = random.Random(0), list(works.common_words())
    records = (
        {
            "texts": [" ".join(dice.choices(words, k=_WORDS)) for _ in range(_TURNS)],
            "waits": [round(dice.uniform(*waits), 2) for _ in range(_TURNS - 1)],
        }
        for _ in range(dialogues)
    )
    write_jsonl(source := folder / "in/a.jsonl", records)
    return source


def _job(folder, output, engine, params):
    request = {"program": "benchmarks.dialogue:talk", "params": params}
    return job_file(folder, model=CHAT_MODEL, request=request, engine=engine, output=output)


def _span_and_busy(log):
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    span = steps[-1][0] + steps[-1][1] - steps[0][0]
    return span, sum(step[1] for step in steps) / span


def _loop(records, arguments, params):
    """Makes one call for each turn, and runs all its tools at once."""
    from vllm import LLM, SamplingParams

    llm, chats = LLM(**arguments), [[] for _ in records]
    for turn in range(_TURNS):
        time.sleep(max(record["waits"][turn - 1] for record in records) if turn else 0)
        for chat, record in zip(chats, records, strict=True):
            chat.append({"role": "user", "content": record["texts"][turn]})
        outputs = llm.chat(chats, SamplingParams(**params), use_tqdm=False)
        for chat, output in zip(chats, outputs, strict=True):
            chat.append({"role": "assistant", "content": output.outputs[0].text})
    return [chat[-1]["content"] for chat in chats]


if __name__ == "__main__":
    source, destination, *given = sys.argv[1:]
    records = [json.loads(line) for line in Path(source).read_text().splitlines()]
    Path(destination).write_text(json.dumps(_loop(records, *map(json.loads, given))))
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)  # vLLM's threads sometimes abort the interpreter as it takes itself apart
