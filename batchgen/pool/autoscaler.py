"""Finds out whether the cluster can grow, by what nodes, and whether it is growing.

Every head runs a monitor, which scales the cluster only if it was given a configuration. KubeRay
turns that monitor off, and runs its autoscaler in a container of its own.
"""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray._private import ray_constants, worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental import internal_kv

from batchgen.pool import cluster
from batchgen.pool.node_watch import Outlook
from batchgen.pool.placement import Growth, Resources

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


def outlook() -> Outlook:
    """Reads the reports of both versions of the autoscaler. Only one of them is running."""
    reply = worker.global_worker.gcs_client.get_cluster_status(timeout_s=_TIMEOUT_S)
    state = GetClusterStatusReply.FromString(reply).autoscaling_state
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    first = json.loads(status or "{}").get("autoscaler_report", {})
    coming = (
        state.pending_instance_requests,
        state.pending_instances,
        state.failed_instance_requests,  # it asks again, as for spot nodes that are scarce
        first.get("pending_launches"),
        first.get("pending_nodes"),
    )
    refused = [_total([request]) for request in state.infeasible_resource_requests]
    refused += [_total(gang.requests) for gang in state.infeasible_gang_resource_requests]
    return Outlook(cluster.live_nodes(), any(coming), refused)


def _total(requests: Any) -> Resources:
    total: Counter[str] = Counter()
    for request in requests:
        total.update(dict(request.resources_bundle))
    return dict(total)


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
