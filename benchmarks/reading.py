"""Measures how fast one reader turns each format into requests, and a Delta table into the same."""

import statistics
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import measure
from tests.support.jobs import job_file

_ROWS_IN_FILE = 500_000
_READ_ALL = """
import gc, sys, batchgen
from batchgen.render.windows import read_windows
from batchgen.sources.files import list_input
from batchgen.state.documents import Cursor
gc.set_threshold(50_000)
job = batchgen.load_job(sys.argv[1])
windows = read_windows(job, list_input(job.input, job.output), Cursor())
assert sum(map(lambda window: len(window.all_records()), windows)) == int(sys.argv[2])
"""


def compare(folder: Path, records: int, formats: tuple[str, ...], runs: int) -> None:
    """The ratios are against the first format."""
    jobs = {name: _write(folder / name, name, records) for name in formats}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in formats}
    for _ in range(runs):
        for name, job in jobs.items():
            run = measure.python("-c", _READ_ALL, job, str(records), watch_memory=True)
            found[name].append((records / run.seconds, run.peaks["any"] / 2**20))
            print(f"  {name}: {found[name][-1][0]:,.0f} records/s", file=sys.stderr)
    medians = {n: list(map(statistics.median, zip(*found[n], strict=True))) for n in formats}
    for name, (rate, peak) in medians.items():
        print(
            f"{name}: {rate:,.0f} records/s, {rate / medians[formats[0]][0]:.2f}x, {peak:.0f} MiB"
        )


def _write(folder: Path, format_: str, records: int) -> Path:
    (source := folder / "in").mkdir(parents=True)
    for start in range(0, records, _ROWS_IN_FILE):
        numbers = range(start, min(records, start + _ROWS_IN_FILE))
        texts = [f"Say something about the number {n}." for n in numbers]
        table, path = pa.table({"id": numbers, "prompt": texts}), source / f"{start:09}.{format_}"
        if format_ == "delta":
            from deltalake import write_deltalake

            write_deltalake(source, table, mode="append")
        elif format_ == "parquet":
            pq.write_table(table, path)
        elif format_ == "csv":
            pyarrow.csv.write_csv(table, path)
        else:
            table.to_pandas().to_json(path, orient="records", lines=True)
    return job_file(folder)
