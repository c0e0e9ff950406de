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
from batchgen.pool.interruptible import interruptible
from batchgen.pool.node_watch import AutoscalerStatus
from batchgen.pool.placement import Growth, Resources

_TIMEOUT_S = 180
_UNLIMITED_WORKERS = 1 << 20
_HEAD_RESOURCE = "node:__internal_head__"


def growth() -> Growth | None:
    """Returns the kinds of node that may be added, or None if it grows by unknown kinds."""
    head = _head_node()
    if head == ray.get_runtime_context().get_node_id():
        return interruptible(_growth_on_head)()
    pending = cluster.submit(_growth_on_head, num_cpus=0, scheduling_strategy=cluster.on_node(head))
    kinds: Growth | None = cluster.result(pending, _TIMEOUT_S)
    return kinds


@interruptible
def status() -> AutoscalerStatus:
    """Reads the reports of both versions of the autoscaler. Only one of them is running."""
    reply = worker.global_worker.gcs_client.get_cluster_status(timeout_s=_TIMEOUT_S)
    v2_state = GetClusterStatusReply.FromString(reply).autoscaling_state
    v1_status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    v1_report = json.loads(v1_status or "{}").get("autoscaler_report", {})
    coming = (
        v2_state.pending_instance_requests,
        v2_state.pending_instances,
        v2_state.failed_instance_requests,  # it asks again, as for spot nodes that are scarce
        v1_report.get("pending_launches"),
        v1_report.get("pending_nodes"),
    )
    refused = [_total([request]) for request in v2_state.infeasible_resource_requests]
    refused += [_total(gang.requests) for gang in v2_state.infeasible_gang_resource_requests]
    return AutoscalerStatus(cluster.live_nodes(), is_adding=any(coming), refused=refused)


def _head_node() -> str | None:
    for node_id, resources in cluster.live_nodes().items():
        if _HEAD_RESOURCE in resources:
            return node_id
    return None


def _total(requests: Any) -> Resources:
    total: Counter[str] = Counter()
    for request in requests:
        total.update(dict(request.resources_bundle))
    return dict(total)


def _growth_on_head() -> Growth | None:
    options = _monitor_options()
    if options is None:
        if internal_kv._internal_kv_get(b"AutoscalerMetricsAddress"):
            return None  # an autoscaler runs elsewhere, as on KubeRay
        return []
    path = options.get("--autoscaling-config")
    if not path:
        return []
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        config = yaml.safe_load(Path(path).expanduser().read_text())
        return [
            (kind["resources"], kind.get("max_workers", _UNLIMITED_WORKERS))
            for name, kind in config["available_node_types"].items()
            if name != config["head_node_type"]
        ]
    return None


def _monitor_options() -> dict[str, str] | None:
    """Returns the command-line options of this cluster's monitor, or None if it has none.

    One machine may have several clusters, so the monitor is known by its folder for logs.
    """
    logs = worker._global_node.get_logs_dir_path()
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_monitor = any(word.endswith("/monitor.py") and "autoscaler" in word for word in words)
        if is_monitor and f"--logs-dir={logs}" in words:
            return dict(word.split("=", 1) for word in words if "=" in word)
    return None
