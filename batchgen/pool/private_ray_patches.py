"""Changes what Ray has no setting for, by replacing private names. A name that has moved is left.

A private Ray is spared four processes that serve a cluster's autoscaler and dashboard. They take a
third of the CPU of a start.
"""

import types
import uuid
from typing import Any


def without_cluster_services() -> None:
    from ray._private import node

    _replace(node.Node, start_monitor=_nothing, start_api_server=_nothing)


def without_data_services() -> None:
    """Ray Data would start an actor for its statistics, and one to share out the cluster."""
    from ray.data._internal import stats
    from ray.data._internal.execution import streaming_executor

    _replace(streaming_executor, create_cluster_autoscaler=_FixedCluster)
    _replace(
        getattr(stats, "_StatsManager", None),
        register_dataset_to_stats_actor=_nothing,
        update_execution_metrics=_nothing,
        update_iteration_metrics=_nothing,
        gen_dataset_id_from_stats_actor=lambda: uuid.uuid4().hex,
    )


def allow_nodes_on_loopback() -> None:
    """The setting that keeps Ray on loopback also makes `ray start` refuse to join a cluster."""
    from ray.scripts import scripts

    settings = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    _replace(scripts, ray_constants=types.SimpleNamespace(**settings))


class _FixedCluster:
    """Stands in for Ray Data's autoscaler."""

    def __init__(self, *_: Any, **__: Any) -> None:
        import ray
        from ray.data import ExecutionResources

        self._resources = ExecutionResources.from_resource_dict(ray.cluster_resources())

    def get_total_resources(self) -> Any:
        return self._resources

    def __getattr__(self, _: str) -> Any:
        return _nothing


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _replace(target: object, **values: object) -> None:
    """Replaces all these attributes, or none if any is missing."""
    if all(hasattr(target, name) for name in values):
        for name, value in values.items():
            setattr(target, name, value)
