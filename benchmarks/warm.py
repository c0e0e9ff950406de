"""Measures the two ways in which a small job avoids a cold start of Ray."""

import statistics

from batchgen.launch import warm
from benchmarks import measure
from tests.support.jobs import ON_RAY, job_file, prompts
from tests.support.server import Server


def compare(folder, records, runs):
    def submit(name, engine, *options):
        job = job_file(folder, prompts(records), engine=engine)
        run = measure.python(
            "-m", "batchgen", "submit", job, "--json", "--output", folder / name, *options
        )
        assert run.summary["records"]["ok"] == records
        return run.seconds, run.time_of("first_request_at") - run.began

    server = Server()
    client = {"type": "openai", "base_url": server.url}
    on_ray = []
    in_process = []
    for n in range(runs):
        on_ray.append(submit(f"ray-{n}", client | ON_RAY))
        in_process.append(submit(f"alone-{n}", client))
    server.stop()
    _show_ratio(("A server, through Ray", on_ray), ("A server, with no Ray", in_process))

    own = {"type": "benchmarks.simulated:Instant"}
    cold = [submit(f"cold-{n}", own) for n in range(runs)]
    try:
        _, *kept = (submit(f"warm-{n}", own, "--keep-warm", 600) for n in range(1 + runs))
    finally:
        warm.stop_idle()
    _show_ratio(("Your own engine, cold", cold), ("Your own engine, warm", kept))


def _show_ratio(slow, quick):
    medians = []
    for name, timings in (slow, quick):
        whole, first = map(statistics.median, zip(*timings, strict=True))
        medians.append(whole)
        print(f"{name}: {whole:.2f} s, with the first request after {first:.2f} s")
    print(f"Ratio: {medians[1] / medians[0]:.2f}")
