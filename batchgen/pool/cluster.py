"""Talks to the Ray cluster that this process has joined."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pool.placement import Placement, Resources

Value = TypeVar("Value")

NODE_LABEL = "ray.io/node-id"
ENGINE_ENVIRONMENT = {
    "env_vars": {
        # Arrow's own allocator keeps megabytes for each thread that has used it.
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        # Else Ray sets OMP_NUM_THREADS to 1, and vLLM then loads its weights on one thread.
        "RAY_NUM_THREADS_ENV_VARS": "",
    }
}


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def draining_nodes() -> set[str]:
    """Returns the nodes that an autoscaler, or a spot warning passed on to Ray, will take away."""
    return set(ray_state.get_draining_nodes())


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
    options |= {"runtime_env": ENGINE_ENVIRONMENT, "label_selector": away_from(placement.unfit)}
    return {name: value for name, value in options.items() if value is not None}


def away_from(nodes: tuple[str, ...]) -> dict[str, str] | None:
    return {NODE_LABEL: f"!in({','.join(nodes)})"} if nodes else None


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
