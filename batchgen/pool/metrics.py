"""Exports a replica's counts as Ray metrics. Prometheus sees `ray_batchgen_*_total`."""

import asyncio
from collections.abc import Callable

from ray.util.metrics import Counter

from batchgen.results.summary import ReplicaStatus

_METRICS = {
    "records": ("batchgen_records", "Records finished"),
    "failures": ("batchgen_failures", "Records finished that are not ok"),
    "prompt_tokens": ("batchgen_prompt_tokens", "Prompt tokens processed"),
    "completion_tokens": ("batchgen_completion_tokens", "Tokens generated"),
    "restarts": ("batchgen_engine_restarts", "Engines rebuilt after a death or a stall"),
}


async def export_metrics(job_name: str, read_status: Callable[[], ReplicaStatus]) -> None:
    """Runs until it is cancelled."""
    counters = {key: Counter(*about, ("job_name",)) for key, about in _METRICS.items()}
    sent = dict.fromkeys(_METRICS, 0)
    while True:
        status = read_status()
        for key, counter in counters.items():
            if (more := getattr(status, key) - sent[key]) > 0:
                counter.inc(more, {"job_name": job_name})
                sent[key] += more
        await asyncio.sleep(1)
