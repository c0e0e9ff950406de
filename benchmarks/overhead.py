"""Measures what batchgen costs for each record, with the journal on."""

import shutil
import statistics

import pyarrow.dataset

from benchmarks import measure, workloads
from tests.support.jobs import job_file


def compare(folder, records, runs):
    source = workloads.short_records(folder / "in", records)
    job = job_file(folder, engine={"type": "benchmarks.simulated:Instant"})
    ratios = []
    for _ in range(runs):
        ours = measure.submit(job)
        bare = measure.python("-m", "benchmarks.peers", "ray.data", source, folder / "bare")
        for results in ("out/results", "bare"):
            assert pyarrow.dataset.dataset(folder / results).count_rows() == records
            shutil.rmtree(folder / results.partition("/")[0])
        ratios.append(bare.seconds / ours.seconds)
        first = ours.time_of("first_request_at") - ours.began
        print(
            f"batchgen: {ours.seconds:.1f} s, with the first request after {first:.1f} s. "
            f"Ray Data: {bare.seconds:.1f} s. Ratio: {ratios[-1]:.2f}",
            flush=True,
        )
    print(f"Median ratio: {statistics.median(ratios):.2f}")
