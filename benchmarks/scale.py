"""Ten times the records should take the same memory, and start and resume as soon."""

import shutil

from benchmarks import measure, workloads
from tests.support.jobs import job_file

_PROCESSES = ("driver", "scheduler", "reader", "replica")


def compare(folder, records):
    for shape, options in (
        ("many files", {}),
        ("one gzip file", {"per_file": 10**12, "compressed": True}),
    ):
        small, large = (_run(folder / shape, count, **options) for count in (records, 10 * records))
        print(f"{shape}, {records:,}: {_show(small)}\n{shape}, {10 * records:,}: {_show(large)}")
        growth = (
            f"{kind} {large[f'{kind} MiB'] - small[f'{kind} MiB']:+.0f}" for kind in _PROCESSES
        )
        print(f"  growth in MiB: {', '.join(growth)}", flush=True)


def _run(folder, count, **options):
    workloads.short_records(folder / "in", count, **options)
    job = job_file(folder, engine={"type": "benchmarks.simulated:Instant"})
    run = measure.submit(job, watch_memory=True)
    assert all(run.peaks[kind] for kind in _PROCESSES)
    for part in sorted((folder / "out" / "results").iterdir())[::100]:
        part.unlink()
    resumed = measure.submit(job)
    assert run.summary["records"]["ok"] == resumed.summary["records"]["ok"] == count
    shutil.rmtree(folder)
    return {
        "seconds": run.seconds,
        **{f"{kind} MiB": run.peaks[kind] / 2**20 for kind in _PROCESSES},
        "s to first request": run.time_of("first_request_at") - run.began,
        "s to first request at 99%": resumed.time_of("first_request_at") - resumed.began,
    }


def _show(figures):
    return ", ".join(f"{value:.1f} {key}" for key, value in figures.items())
