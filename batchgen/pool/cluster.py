"""Talks to the Ray cluster that this process has joined."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.pool.interruptible import interruptible
from batchgen.pool.placement import Placement, Resources

Value = TypeVar("Value")

NODE_LABEL = "ray.io/node-id"
# For an actor that takes all its calls at once, however many replicas or requests there are.
MAX_ACTOR_CONCURRENCY = 100_000
ENGINE_ENVIRONMENT = {
    "env_vars": {
        # Arrow's own allocator keeps megabytes for each thread that has used it.
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        # Else Ray sets OMP_NUM_THREADS to 1, and vLLM then loads its weights on one thread.
        "RAY_NUM_THREADS_ENV_VARS": "",
    }
}


@interruptible
def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


@interruptible
def free_resources() -> dict[str, Resources]:
    """Returns what each node has that nothing has reserved."""
    return dict(ray_state.available_resources_per_node())


@interruptible
def draining_nodes() -> set[str]:
    """Returns the nodes that an autoscaler, or a spot warning passed on to Ray, will take away."""
    return set(ray_state.get_draining_nodes())


def on_node(node: str | None = None) -> Any:
    """Pins work to a node. The default is the driver's, whose loss ends the run anyway."""
    node_id = node or ray.get_runtime_context().get_node_id()
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def reservation(placement: Placement) -> dict[str, Any]:
    """Returns Ray's options for a replica's actor.

    It reserves a CPU only if the job asks for one, since that could starve the readers.
    """
    resources = dict(placement.resources)
    if placement.spans_nodes:  # its engine reserves them, in a placement group
        resources = {}
    cpus = resources.pop("CPU", 0)
    gpus = resources.pop("GPU", None)
    memory = resources.pop("memory", None)
    options = {
        "num_cpus": cpus,
        "num_gpus": gpus,
        "memory": memory,
        "resources": resources or None,
        "runtime_env": ENGINE_ENVIRONMENT,
        "label_selector": away_from(placement.unfit),
    }
    return {name: value for name, value in options.items() if value is not None}


def away_from(nodes: tuple[str, ...]) -> dict[str, str] | None:
    """Returns a label selector that matches all other nodes, or None if there is none to avoid."""
    return {NODE_LABEL: f"!in({','.join(nodes)})"} if nodes else None


def restart_actor(actor: Any) -> None:
    ray.kill(actor, no_restart=False)


@interruptible
def submit(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Starts the function as a Ray task, with Ray's `options`. `result` waits for it."""
    task = ray.remote(_value_or_failure).options(max_retries=0, **options)
    return task.remote(function, *args)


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


def _value_or_failure(function: Callable[..., Value], *args: Any) -> Value | Failure:
    try:
        return function(*args)
    except Exception as error:
        return Failure.of(error)
