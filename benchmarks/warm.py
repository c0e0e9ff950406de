"""Measures a small job on an engine that is warm, against the same job from a cold start."""

import statistics

from batchgen.launch import warm
from benchmarks import measure
from tests.support.jobs import job_file, prompts


def compare(folder, records, runs):
    job = job_file(folder, prompts(records), engine={"type": "benchmarks.simulated:Instant"})

    def submit(name, *options):
        run = measure.python(
            "-m", "batchgen", "submit", job, "--json", "--output", folder / name, *options
        )
        assert run.summary["records"]["ok"] == records
        return run.seconds, run.time_of("first_request_at") - run.began

    cold = [submit(f"cold-{n}") for n in range(runs)]
    try:
        _, *kept = (submit(f"warm-{n}", "--keep-warm", 600) for n in range(1 + runs))
    finally:
        warm.stop_idle()
    medians = {}
    for name, found in (("Cold", cold), ("Warm", kept)):
        medians[name], first = map(statistics.median, zip(*found, strict=True))
        print(f"{name}: {medians[name]:.2f} s, with the first request after {first:.2f} s")
    print(f"Ratio: {medians['Warm'] / medians['Cold']:.2f}")
