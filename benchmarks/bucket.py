"""Measures what a slow bucket costs a job, against a disk."""

import statistics

import fsspec

from benchmarks import measure
from tests.support.faults import Proxy
from tests.support.jobs import job_file
from tests.support.minio import running_minio

SLOTS, ANSWER_S = 64, 0.2
ADDED_S = (0.05, 0.1)


def compare(folder, records, runs):
    ratios = []
    with running_minio(folder / "minio") as options:
        fsspec.filesystem("s3", **options).mkdir("answers")
        slow = options | {"endpoint_url": Proxy(options["endpoint_url"], added_s=ADDED_S).url}
        for run in range(runs):
            on_disk = _rate(folder / f"disk-{run}", records, "out")
            output = {"path": f"s3://answers/{run}", "storage_options": slow}
            in_bucket = _rate(folder / f"bucket-{run}", records, output)
            ratios.append(in_bucket / on_disk)
            print(f"Records a second: {on_disk:.0f} on disk, {in_bucket:.0f} on MinIO", flush=True)
    print(f"Median ratio: {statistics.median(ratios):.3f}")


def _rate(folder, count, output):
    """Counts from the first request to the last answer."""
    (folder / "starts").mkdir(parents=True)
    engine = {
        "type": "benchmarks.simulated:Sleeping",
        "max_concurrency": SLOTS,
        "args": {"starts": str(folder / "starts")},
    }
    records = [{"prompt": f"{n} takes {ANSWER_S}"} for n in range(count)]
    summary = measure.submit(job_file(folder, records, engine=engine, output=output)).summary
    assert summary["records"]["ok"] == count
    return summary["timings"]["records_per_s"]
