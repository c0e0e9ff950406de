"""Talks to the Ray cluster that this process has joined."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pipeline.placement import Capacity, Placement, Resources

Value = TypeVar("Value")


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def capacity() -> Capacity:
    config = ray_state.get_cluster_config()
    growth = [
        (dict(group.resources), group.max_count if group.max_count >= 0 else 1 << 20)
        for group in (config.node_group_configs if config else ())
    ]
    return Capacity(list(live_nodes().values()), growth)


def on_node(node: str | None = None) -> Any:
    """Pins work to a node. The default is the driver's, whose loss ends the run anyway."""
    return NodeAffinitySchedulingStrategy(
        node or ray.get_runtime_context().get_node_id(), soft=False
    )


def reservation(placement: Placement) -> dict[str, Any]:
    """Returns Ray's options for a replica. It reserves no CPU, which would starve the readers."""
    rest = {} if placement.spans_nodes else dict(placement.resources)
    options: dict[str, Any] = {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", None)}
    options |= {"memory": rest.pop("memory", None), "resources": rest or None}
    return {name: value for name, value in options.items() if value is not None}


def restart_actor(actor: Any) -> None:
    ray.kill(actor, no_restart=False)


def submit(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return ray.remote(_as_data).options(max_retries=0, **options).remote(function, *args)


def result(pending: Any, timeout_s: float | None = None) -> Any:
    """Returns what a submitted function returned, or raises its error, picklable or not."""
    try:
        value = ray.get(pending, timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise BatchgenError(
            f"A Ray worker failed. Is the same batchgen installed on every node?\n{describe(error)}"
        ) from None
    if isinstance(value, Failure):
        raise value.error()
    return value


def _as_data(function: Callable[..., Value], *args: Any) -> Value | Failure:
    try:
        return function(*args)
    except Exception as error:
        return Failure.of(error)
