"""Runs whole jobs with a cascade, and counts the records that the main model gets."""

import json
import statistics

import fsspec
import numpy as np

import batchgen
from batchgen.engines import Engine
from benchmarks import measure
from benchmarks.simulated import reply
from tests.support.jobs import job_file, write_jsonl
from tests.support.offline import EMBEDDING_MODEL

_OTHER = "other"
_GENERATED_LABELS = [f"topic_{number}" for number in range(10)]
_DIMENSIONS = 384
# With this much noise, the cheap model alone cannot keep the promise.
_NOISE = 0.3


class Labelled(Engine):
    """Stands in for the main model. A prompt begins with its own label."""

    async def send(self, request):
        return reply(request.body["messages"][0]["content"].partition("\n")[0])


class Noisy(Engine):
    """Embeds a text as its label's direction, with noise."""

    async def start(self):
        self._dice = np.random.default_rng(0)

    async def send(self, request):
        vector = _NOISE * self._dice.standard_normal(_DIMENSIONS, np.float32)
        label = request.body["input"].partition(" ")[0]
        if label in _GENERATED_LABELS:
            vector[_GENERATED_LABELS.index(label)] += 1
        return {"data": [{"embedding": vector}], "usage": {"prompt_tokens": 8}}


def on_table(folder, table, groups, runs):
    with fsspec.open(table, "rt", compression="infer") as file:
        records = [json.loads(line) for line in file]
    if groups:
        for record in records:
            record["label"] = next((name for name in groups if name in record["label"]), _OTHER)
    labels = sorted({record["label"] for record in records})
    write_jsonl(folder / "in/a.jsonl", records)
    cascade = {"model": EMBEDDING_MODEL, "text": "{{ text }}"}
    shares = []
    for run in range(runs):
        job = _job(folder, labels, cascade, output=f"out-{run}")
        shares.append(_report(job, measure.submit(job)))
    print(
        f"{len(records):,} records, {len(labels)} labels: "
        f"the main model gets {statistics.median(shares):.1%}, as the median of {runs}"
    )


def on_generated(folder, count):
    (folder / "in").mkdir()
    labels = np.random.default_rng(0).choice(_GENERATED_LABELS, count)
    with (folder / "in/a.jsonl").open("w") as file:
        for number, label in enumerate(labels):
            print(json.dumps({"label": label, "text": f"{label} {number}"}), file=file)
    engine = {"type": "benchmarks.cascade:Noisy"}
    cascade = {"model": "noisy", "text": "{{ text }}", "engine": engine}
    job = _job(folder, _GENERATED_LABELS, cascade, output="out")
    run = measure.submit(job, watch_memory=True)
    _report(job, run)
    kinds = ("driver", "reader", "replica", "any")
    print("Simulated. In MiB:", ", ".join(f"{kind} {run.peaks[kind] >> 20}" for kind in kinds))


def _job(folder, labels, cascade, output):
    return job_file(
        folder,
        request={"prompt": "{{ label }}\n{{ text }}", "choices": labels},
        engine={"type": "benchmarks.cascade:Labelled"},
        cascade=cascade,
        output=output,
    )


def _report(job, run):
    """Checks every row against its true label. Returns the main model's share."""
    total = 0
    agreeing = 0
    for batch in batchgen.read_results(job).to_batches(columns=["text", "input"]):
        for row in batch.to_pylist():
            total += 1
            agreeing += row["text"] == json.loads(row["input"])["label"]
    cascade = run.summary["cascade"]
    assert total == run.summary["records"]["total"] == cascade["main"] + cascade["cheap"]
    share = cascade["main"] / total
    print(
        f"The main model got {share:.1%} ({cascade['trained']:,} for training, "
        f"{cascade['audited']:,} audited). {agreeing / total:.2%} of the labels are its own. "
        f"{run.seconds:.0f} s",
        flush=True,
    )
    return share
