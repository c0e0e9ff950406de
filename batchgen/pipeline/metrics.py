"""A replica's counts as Ray metrics. Prometheus sees them as `ray_batchgen_*_total`."""

from ray.util.metrics import Counter

from batchgen.results.summary import ReplicaStatus

_METRICS = {
    "records": ("batchgen_records", "Records finished"),
    "failures": ("batchgen_failures", "Records finished that are not ok"),
    "prompt_tokens": ("batchgen_prompt_tokens", "Prompt tokens processed"),
    "completion_tokens": ("batchgen_completion_tokens", "Tokens generated"),
    "restarts": ("batchgen_engine_restarts", "Engines rebuilt after a death or a stall"),
}


class Metrics:
    def __init__(self, job_name: str) -> None:
        self._tags = {"job_name": job_name}
        self._counters = {key: Counter(*about, ("job_name",)) for key, about in _METRICS.items()}
        self._sent = dict.fromkeys(_METRICS, 0)

    def update(self, status: ReplicaStatus) -> None:
        for key, counter in self._counters.items():
            if (more := getattr(status, key) - self._sent[key]) > 0:
                counter.inc(more, self._tags)
                self._sent[key] += more
