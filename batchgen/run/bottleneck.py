"""Names what limits a job, from its replicas' measurements, and the setting that would help."""

import math
from collections import defaultdict

from batchgen.results.summary import Bottleneck, Cause, ReplicaStatus
from batchgen.spec.job import Job

# A running job is judged by about its last minute.
_RECENT_S = 60
# Less than this, in seconds of replicas' time, shows nothing.
_MIN_S = 1.0
_THROTTLED = "The server turns many tries away. Raise its quota, or set engine.requests_per_minute."


class Bottlenecks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._counted: dict[str, dict[Cause, float]] = {}  # by replica
        self._whole: dict[Cause, float] = defaultdict(float)
        self._recent: dict[Cause, float] = defaultdict(float)
        self._is_throttled = False

    def add(self, replicas: list[ReplicaStatus], span_s: float, wait_for_task: Cause) -> None:
        """A replica puts every wait for a task down to reading, but the driver knows better."""
        if replicas:
            self._is_throttled = any(replica.is_throttled for replica in replicas)
        for cause in self._recent:
            self._recent[cause] *= math.exp(-span_s / _RECENT_S)
        for replica in replicas:
            counted = self._counted.get(replica.id, {})
            self._counted[replica.id] = replica.limited_s
            for cause, seconds in replica.limited_s.items():
                real = wait_for_task if cause == "reading" else cause
                added = seconds - counted.get(cause, 0)
                self._whole[real] += added
                self._recent[real] += added

    def recent(self) -> Bottleneck | None:
        return self._largest(self._recent)

    def whole(self) -> Bottleneck | None:
        return self._largest(self._whole)

    def _largest(self, seconds: dict[Cause, float]) -> Bottleneck | None:
        if (total := sum(seconds.values())) < _MIN_S:
            return None
        cause = max(seconds, key=seconds.__getitem__)
        share = round(seconds[cause] / total, 2)
        is_refused = cause == "engine" and self._is_throttled
        fix = _THROTTLED if is_refused else advice(cause, self._job)
        return Bottleneck(cause=cause, share=share, advice=fix)


def advice(cause: Cause, job: Job) -> str:
    engine = job.engine
    if cause == "reading":
        return "Add CPUs, split large CSV or compressed files in input.path, or set input.keep."
    if cause == "program":
        return "Make a record's requests at once, speed up its functions, or add engine.replicas."
    if cause == "storage":
        return "Put output.path on faster or nearer storage, or keep fewer fields (input.keep)."
    if cause == "host_cpu":
        if not engine.traits.has_direct_path:
            return "Raise engine.replicas, on nodes with cores to spare."
        if not job.optimize.direct:
            return "Set optimize.direct: true."
        more = "engine.replicas_per_gpu" if engine.parallel_size == 1 else "engine.replicas"
        return f"Raise {more}, on nodes with about two cores for each replica."
    for key in ("requests_per_minute", "tokens_per_minute", "max_concurrency"):
        if getattr(engine, key):
            return f"Raise engine.{key}, if the engine can take more."
    if not engine.traits.manages_gpus:
        return "Raise engine.max_concurrency or engine.replicas, if the engine can take more."
    return "Add GPUs (engine.replicas). For a small model, try a higher engine.replicas_per_gpu."
