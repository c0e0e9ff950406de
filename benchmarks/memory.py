"""Runs and exports jobs of awkward shapes, and gives the largest process of each."""

import json
import random
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure
from tests.support.jobs import job_file

_EMBED = {"task": "embedding"}


class Shape(NamedTuple):
    write: Callable[[Path], None]
    records: int
    sections: dict[str, Any]
    exports: tuple[str, ...] = ("parquet",)


def _lines(prompts: Callable[[], Iterable[str]]) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        with (folder / "a.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts())

    return write


def _blobs(folder: Path) -> None:
    blob = pa.DictionaryArray.from_arrays([0] * 3000, [random.Random(0).randbytes(1 << 20)])
    table = pa.table({"prompt": [f"p{n}" for n in range(3000)], "blob": blob})
    pq.write_table(table, folder / "a.parquet", store_schema=False)


def _short(count: int) -> Callable[[Path], None]:
    return _lines(lambda: (f"p{n}" for n in range(count)))


SHAPES = {
    "identical": Shape(
        _lines(lambda: ("same" if n % 10 else f"p{n}" for n in range(100_000))),
        100_000,
        {"request": _EMBED},
    ),
    "vectors": Shape(_short(200_000), 200_000, {"request": _EMBED}),
    "long-answers": Shape(
        _short(100_000), 100_000, {"optimize": {"order": "job"}}, ("parquet", "jsonl", "csv")
    ),
    "unused-blobs": Shape(_blobs, 3000, {"input": {"path": "in", "keep": []}}),
    "kept-blobs": Shape(_blobs, 3000, {}),
    "long-prompts": Shape(
        _lines(lambda: (f"😀 {random.Random(n).randbytes(4 << 20).hex()}" for n in range(100))),
        100,
        {"optimize": {"order": "job"}},
        ("parquet", "jsonl"),
    ),
}


def run(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        shape, place = SHAPES[name], folder / name
        (place / "in").mkdir(parents=True)
        shape.write(place / "in")
        job = job_file(place, engine={"type": "benchmarks.simulated:Wordy"}, **shape.sections)
        submit = measure.submit(job, watch_memory=True)
        assert submit.summary["records"]["ok"] == shape.records
        peaks = {kind: submit.peaks[kind] for kind in ("driver", "reader", "replica")}
        began = time.monotonic()
        for suffix in shape.exports:
            arguments = ("-m", "batchgen", "export", job, place / f"e.{suffix}")
            peaks[f"export to {suffix}"] = measure.python(*arguments, watch_memory=True).peaks[
                "any"
            ]
            (place / f"e.{suffix}").unlink()
        shown = ", ".join(f"{kind} {size >> 20}" for kind, size in peaks.items())
        times = f"{submit.seconds:.0f} s to run, {time.monotonic() - began:.0f} s to export"
        print(f"{name}, in MiB: {shown}; {times}", flush=True)
        shutil.rmtree(place)


def sync(folder: Path, records: int) -> None:
    """Puts one record in front of a finished job's file, which moves all the others."""
    (folder / "in").mkdir()
    _short(records)(folder / "in")
    job = job_file(folder, engine={"type": "benchmarks.simulated:Instant"})
    measure.submit(job)
    path = folder / "in/a.jsonl"
    path.write_bytes(b'{"prompt": "new"}\n' + path.read_bytes())
    run = measure.python(
        "-m", "batchgen", "submit", job, "--json", "--sync-input", watch_memory=True
    )
    assert (run.summary["kept_answers"], run.summary["records"]["ok"]) == (records, records + 1)
    peak = run.peaks["any"] >> 20
    print(f"{records:,} answers kept in {run.seconds:.0f} s. The largest process: {peak} MiB")
