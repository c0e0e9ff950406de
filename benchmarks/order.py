"""Orders jobs that are far larger than a window, with nothing set."""

import json
import shutil
import statistics
from pathlib import Path

import pyarrow.compute as pc

import batchgen
from benchmarks import measure, workloads
from tests.support.jobs import job_file

_QUESTIONS, _DOCUMENT_BYTES = 8, 8000
_GREEDY = {"temperature": 0, "max_tokens": 8}


def documents(folder: Path, megabytes: tuple[int, ...], shuffled: bool, runs: int) -> None:
    for size in megabytes:
        count = size * 10**6 // (_QUESTIONS * _DOCUMENT_BYTES)
        source = workloads.questions(folder / "in", count, _QUESTIONS, _DOCUMENT_BYTES, shuffled)
        layout = "shuffled" if shuffled else "a question to a file"
        print(f"{size:,} MB: {count:,} documents, {layout}", flush=True)
        found = [_one_run(folder, source, count) for _ in range(runs)]
        print(f"  median: {_show({k: statistics.median(f[k] for f in found) for k in found[0]})}")
        shutil.rmtree(source)


def duplicates(folder: Path, records: int) -> None:
    workloads.short_records(folder / "in/first", records)
    shutil.copytree(folder / "in/first", folder / "in/again")
    engine = {"type": "benchmarks.simulated:Counting"}
    job = job_file(folder, engine=engine, request={"params": _GREEDY})
    run = measure.submit(job)
    assert run.summary["records"]["ok"] == 2 * records
    sent = pc.max(batchgen.read_results(job).to_table(["text"])["text"].cast("int64")).as_py()
    print(f"{2 * records:,} records, {sent:,} requests at the engine, in {run.seconds:.0f} s")


def ordering_seconds(output: Path) -> float:
    """Returns the time from taking the output, which comes before the sample, to the last merge."""
    merged = [path.stat().st_mtime for path in output.glob("_state/merges/*")]
    return max(merged) - (output / "_state/job.json").stat().st_mtime if merged else 0


def _one_run(folder: Path, source: Path, count: int) -> dict[str, float]:
    engine = {"type": "benchmarks.simulated:Caching", "args": {"documents": 200}}
    run = measure.submit(
        job_file(folder, engine=engine, request={"params": _GREEDY}), watch_memory=True
    )
    tokens, ordering_s = run.summary["tokens"], ordering_seconds(folder / "out")
    assert run.summary["records"]["ok"] == count * _QUESTIONS
    shutil.rmtree(folder / "out")
    measure.python("-m", "benchmarks.peers", "ray.data sort", source, folder / "seconds")
    bare_s = json.loads((folder / "seconds").read_text())
    figures = {
        "times computed": (tokens["prompt"] - tokens["cached"]) / count,
        "s in all": run.seconds,
        "s ordering": ordering_s,
        "s for Ray Data's sort": bare_s,
        "times that sort": ordering_s / bare_s,
        "MiB in the largest process": run.peaks["any"] / 2**20,
        "MiB of the object store": run.peaks["object store"] / 2**20,
    }
    print(f"  {_show(figures)}", flush=True)
    return figures


def _show(figures: dict[str, float]) -> str:
    return ", ".join(f"{value:.3g} {key}" for key, value in figures.items())
