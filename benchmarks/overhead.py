"""What batchgen costs for each record, with the journal on."""

import pyarrow.dataset

from benchmarks import measure, workloads
from tests.support.jobs import job_file


def compare(folder, records):
    source = workloads.short_records(folder / "in", records)
    ours = measure.submit(job_file(folder, engine={"type": "benchmarks.simulated:Instant"}))
    bare = measure.python("-m", "benchmarks.peers", "ray.data", source, folder / "bare")
    for name, run, results in (("batchgen", ours, "out/results"), ("Ray Data", bare, "bare")):
        assert pyarrow.dataset.dataset(folder / results).count_rows() == records
        print(f"{name}: {run.seconds:.1f} s, {records / run.seconds:,.0f} records/s")
    print(f"ratio: {bare.seconds / ours.seconds:.2f}")
