"""Names what limits a job, from its replicas' measurements, and the setting that would help."""

import math
from collections import defaultdict

from batchgen.results.summary import Bottleneck, Cause, ReplicaStatus
from batchgen.spec.job import Job

# A running job is judged by about its last minute.
_RECENT_S = 60
# Less of the replicas' time than this is too little to judge by.
_MIN_MEASURED_S = 1.0
_THROTTLED = "The server turns many tries away. Raise its quota, or set engine.requests_per_minute."
_FIXED_ADVICE = {
    "reading": "Add CPUs, split large CSV or compressed files in input.path, or set input.keep.",
    "program": "Make a record's requests at once, speed up its functions, or add engine.replicas.",
    "storage": "Put output.path on faster or nearer storage, or keep fewer fields (input.keep).",
}


class Bottlenecks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._last_reported_s: dict[str, dict[Cause, float]] = {}  # by replica
        self._whole_s: dict[Cause, float] = defaultdict(float)
        self._recent_s: dict[Cause, float] = defaultdict(float)
        self._is_throttled = False
        self._has_gpus = False

    def add(self, replicas: list[ReplicaStatus], span_s: float, task_wait_cause: Cause) -> None:
        """Takes the replicas' reports, `span_s` after their previous ones.

        A replica puts every wait for a task down to reading. The driver knows the real cause.
        """
        if replicas:
            self._is_throttled = any(replica.is_throttled for replica in replicas)
            self._has_gpus |= any(replica.gpus for replica in replicas)
        for cause in self._recent_s:
            self._recent_s[cause] *= math.exp(-span_s / _RECENT_S)
        for replica in replicas:
            previous_s = self._last_reported_s.get(replica.id, {})
            self._last_reported_s[replica.id] = replica.limited_s
            for cause, seconds in replica.limited_s.items():
                real_cause = task_wait_cause if cause == "reading" else cause
                added_s = seconds - previous_s.get(cause, 0)
                self._whole_s[real_cause] += added_s
                self._recent_s[real_cause] += added_s

    def recent(self) -> Bottleneck | None:
        return self._largest(self._recent_s)

    def whole(self) -> Bottleneck | None:
        return self._largest(self._whole_s)

    def _largest(self, seconds: dict[Cause, float]) -> Bottleneck | None:
        total_s = sum(seconds.values())
        if total_s < _MIN_MEASURED_S:
            return None
        cause = max(seconds, key=lambda cause: seconds[cause])
        share = round(seconds[cause] / total_s, 2)
        return Bottleneck(cause=cause, share=share, advice=self._advice(cause))

    def _advice(self, cause: Cause) -> str:
        if cause == "engine":
            return self._engine_advice()
        if cause == "host_cpu":
            return self._host_cpu_advice()
        return _FIXED_ADVICE[cause]

    def _engine_advice(self) -> str:
        engine = self._job.engine
        if self._is_throttled:
            return _THROTTLED
        for key in ("requests_per_minute", "tokens_per_minute", "max_concurrency"):
            if getattr(engine, key):
                return f"Raise engine.{key}, if the engine can take more."
        if not engine.traits.manages_gpus:
            return "Raise engine.max_concurrency or engine.replicas, if the engine can take more."
        if not self._has_gpus:
            return "The model runs on a CPU. Use a GPU, or raise engine.replicas on more nodes."
        return (
            "Add GPUs (engine.replicas). For a small model, try a higher engine.replicas_per_gpu."
        )

    def _host_cpu_advice(self) -> str:
        engine = self._job.engine
        if not engine.traits.has_direct_path:
            return "Raise engine.replicas, on nodes with cores to spare."
        if not self._job.optimize.direct:
            return "Set optimize.direct: true."
        can_share_gpu = self._has_gpus and engine.parallel_size == 1
        key = "engine.replicas_per_gpu" if can_share_gpu else "engine.replicas"
        return f"Raise {key}, on nodes with about two cores for each replica."
