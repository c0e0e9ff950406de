"""Finds out whether the cluster can grow, and by what nodes. Ray has no call that says.

Every head runs a monitor, which scales the cluster only if it was given a configuration. KubeRay
turns that monitor off, and runs its autoscaler in a container of its own.
"""

from contextlib import suppress
from pathlib import Path

import psutil
import ray
import yaml
from ray._private import worker
from ray.experimental import internal_kv

from batchgen.pipeline import cluster
from batchgen.pipeline.placement import Growth

_TIMEOUT_S = 180
_UNBOUNDED = 1 << 20


def growth() -> Growth | None:
    """Returns the kinds of node that may be added, or None if it grows by unknown kinds."""
    nodes = cluster.live_nodes()
    head = next((name for name in nodes if "node:__internal_head__" in nodes[name]), None)
    if head == ray.get_runtime_context().get_node_id():
        return _growth_on_head()
    pinned = {"num_cpus": 0, "scheduling_strategy": cluster.on_node(head)}
    found: Growth | None = cluster.result(cluster.submit(_growth_on_head, **pinned), _TIMEOUT_S)
    return found


def _growth_on_head() -> Growth | None:
    if (options := _monitor_options()) is None:
        return None if internal_kv._internal_kv_get(b"AutoscalerMetricsAddress") else []
    if not (path := options.get("--autoscaling-config")):
        return []
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        config = yaml.safe_load(Path(path).expanduser().read_text())
        return [
            (kind["resources"], kind.get("max_workers", _UNBOUNDED))
            for name, kind in config["available_node_types"].items()
            if name != config["head_node_type"]
        ]
    return None


def _monitor_options() -> dict[str, str] | None:
    """One machine may have several clusters. This one's monitor has the same folder for logs."""
    logs = worker._global_node.get_logs_dir_path()
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_monitor = any(word.endswith("/monitor.py") and "autoscaler" in word for word in words)
        if is_monitor and f"--logs-dir={logs}" in words:
            return dict(word.split("=", 1) for word in words if "=" in word)
    return None
