"""Ten times the records should take the same memory, and start and resume as soon."""

import shutil
import statistics

from benchmarks import measure, workloads
from tests.support.jobs import job_file

_PROCESSES = ("driver", "reader", "replica")


def compare(folder, records):
    # Its memory varies by as much as the driver's grows, and every ratio rests on it.
    tries = [_run(folder / "tiny", 100) for _ in range(3)]
    tiny = {key: statistics.median(figures[key] for figures in tries) for key in tries[0]}
    print(f"tiny job: {_show(tiny)}")
    for shape, options in (
        ("many files", {}),
        ("one gzip file", {"per_file": 10**12, "compressed": True}),
    ):
        small, large = (_run(folder / shape, count, **options) for count in (records, 10 * records))
        print(f"{shape}, {records:,}: {_show(small)}\n{shape}, {10 * records:,}: {_show(large)}")
        ratios = (
            f"{key} {(large[key] - tiny[key]) / (small[key] - tiny[key]):.2f}"
            for key in ("seconds", *(f"{kind} MiB" for kind in _PROCESSES))
        )
        print(f"  ratios, less the tiny job: {', '.join(ratios)}", flush=True)


def _run(folder, count, **options):
    workloads.short_records(folder / "in", count, **options)
    job = job_file(folder, engine={"type": "benchmarks.simulated:Instant"})
    run = measure.submit(job, watch_memory=True)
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
