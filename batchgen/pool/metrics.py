"""Exports a replica's counts as Ray metrics. Prometheus sees `ray_batchgen_*_total`."""

import asyncio
from collections.abc import Callable

from ray.util.metrics import Counter

from batchgen.results.summary import ReplicaStatus

# For each field of a replica's status, its metric's name and description.
_METRICS = {
    "records": ("batchgen_records", "Records finished"),
    "failures": ("batchgen_failures", "Records finished that are not ok"),
    "prompt_tokens": ("batchgen_prompt_tokens", "Prompt tokens processed"),
    "completion_tokens": ("batchgen_completion_tokens", "Tokens generated"),
    "restarts": ("batchgen_engine_restarts", "Engines rebuilt after a death or a stall"),
}


async def export_metrics(job_name: str, read_status: Callable[[], ReplicaStatus]) -> None:
    """Runs until it is cancelled."""
    counters = {
        field: Counter(name, description, ("job_name",))
        for field, (name, description) in _METRICS.items()
    }
    exported = dict.fromkeys(_METRICS, 0)
    while True:
        status = read_status()
        for field, counter in counters.items():
            increase = getattr(status, field) - exported[field]
            if increase > 0:
                counter.inc(increase, {"job_name": job_name})
                exported[field] += increase
        await asyncio.sleep(1)
