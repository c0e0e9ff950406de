"""Decides how many replicas to run and what each reserves, in plain functions."""

from collections import Counter
from dataclasses import dataclass, field

from batchgen.errors import BatchgenError
from batchgen.spec.job import EngineSpec

Resources = dict[str, float]
# The kinds of node that an autoscaler may add, each with the most that it may run.
Growth = list[tuple[Resources, int]]

# Ray's own way to ask for a type of GPU without using any of it up.
_ACCELERATOR_SHARE = 0.001
# Ray counts a GPU in this many steps.
_GPU_STEPS = 10_000


@dataclass(frozen=True)
class Capacity:
    nodes: list[Resources]
    growth: Growth | None = field(default_factory=list)  # None if it grows by unknown kinds


@dataclass(frozen=True)
class Placement:
    replicas: int
    resources: Resources  # of one replica
    spread: int = 1  # into how many stages it is split, if no node can hold it whole
    warning: str | None = None
    room: int | None = None  # the most replicas that the cluster can ever hold, if that is known
    unfit: tuple[str, ...] = ()  # the ids of nodes on which a replica would not start
    awaits_autoscaler: bool = False  # of which it is not known what nodes it can add
    unshared: "Placement | None" = None  # to fall back on, if `auto` chose to share GPUs

    @property
    def spans_nodes(self) -> bool:
        return self.spread > 1

    @property
    def per_node(self) -> Resources:
        """Returns the least that a node needs to hold a replica, or a stage of one that spans."""
        return self.resources | ({"GPU": self.gpus // self.spread} if self.spans_nodes else {})

    def fits_on(self, nodes: dict[str, Resources]) -> bool:
        usable = [node for name, node in nodes.items() if name not in self.unfit]
        return _fit(self.per_node, usable) >= self.spread

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def wanted(self) -> str:
        return _show(self.resources)


def place(spec: EngineSpec, capacity: Capacity, *, vllm_is_cpu_build: bool) -> Placement:
    possible = capacity.nodes + [
        node for node, most in capacity.growth or () for _ in range(min(most, 1024))
    ]
    may_grow = spec.wait_for_nodes or capacity.growth is None
    need = dict(spec.resources)
    has_gpus = any(node.get("GPU") for node in possible)
    if spec.traits.manages_gpus:
        on_gpu = spec.device == "gpu" or (
            spec.device == "auto" and (has_gpus or not vllm_is_cpu_build)
        )
    else:
        on_gpu = (
            not spec.base_url
            and not spec.only_calls_server
            and not need
            and (has_gpus or capacity.growth is None)
            and ("tensor_parallel_size" in spec.model_fields_set or spec.parallel_size > 1)
        )
    if on_gpu:
        share = spec.parallel_size * _GPU_STEPS // spec.sharers / _GPU_STEPS
        need.setdefault("GPU", share)
    if spec.accelerator_type:
        need[f"accelerator_type:{spec.accelerator_type}"] = _ACCELERATOR_SHARE
    stages = spec.pipeline_parallel_size
    may_span = stages > 1 and not spec.command and spec.data_parallel_size == 1
    spread = stages if on_gpu and may_span and not _fit(need, possible) else 1
    piece = Placement(1, need, spread).per_node
    now, ever = (_fit(piece, nodes) // spread for nodes in (capacity.nodes, possible))
    if not ever and not may_grow:
        raise _no_room(spec, need, possible)
    warning, room = None, None if may_grow else ever
    if spec.replicas and ever < spec.replicas.min and not may_grow:
        warning = (
            f"The cluster has room for {ever} of {spec.replicas.min} replicas "
            f"({_show(need)} each). "
            "The rest start if nodes join."
        )
    elif not ever and spec.accelerator_type:
        warning = (
            "No node has that type of GPU yet. KubeRay adds one only from a worker group that "
            f"declares the resource accelerator_type:{spec.accelerator_type} in rayStartParams."
        )
    by_default = max(1, now) if need.keys() - {"CPU", "memory"} else 1
    replicas = spec.replicas.max if spec.replicas else by_default
    awaits = capacity.growth is None and not spec.wait_for_nodes
    return Placement(replicas, need, spread, warning, room, awaits_autoscaler=awaits)


def fit_together(placements: list[Placement], nodes: list[Resources]) -> bool:
    """Tells whether all their replicas are sure of room, wherever Ray has put the first ones."""
    total: Counter[str] = Counter()
    for placement in placements:
        total.update({name: n * placement.replicas for name, n in placement.resources.items()})
    needs = [placement.resources for placement in placements]
    if all(need == needs[0] for need in needs) and not any(one.spans_nodes for one in placements):
        return _fit(needs[0], nodes) >= sum(placement.replicas for placement in placements)
    holders = [node for node in nodes if node.keys() & total.keys()]
    are_whole = all(placement.gpus % 1 == 0 for placement in placements)
    return are_whole and len(holders) == 1 and fits(dict(total), holders[0])


def fits(need: Resources, node: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in need.items())


def _fit(need: Resources, nodes: list[Resources]) -> int:
    if not need:
        return 1 << 30
    return sum(min(_times(name, n, node) for name, n in need.items()) for node in nodes)


def _times(name: str, amount: float, node: Resources) -> int:
    """A part of a GPU must fit inside one GPU."""
    if name == "GPU" and amount < 1:
        return int(node.get(name, 0)) * int(1 / amount + 1e-9)
    return int(node.get(name, 0) / amount + 1e-9)


def _no_room(spec: EngineSpec, need: Resources, nodes: list[Resources]) -> BatchgenError:
    most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in need}
    advice = (
        "Ask for less, or add a node. If nodes will join later, set engine.wait_for_nodes: true."
    )
    if spec.traits.manages_gpus and most.get("GPU") == 0:
        advice = (
            "Run it where there is a GPU, or install a CPU build of vLLM. "
            "If nodes will join later, set engine.wait_for_nodes: true."
        )
    elif (
        spec.traits.manages_gpus and most.get("GPU", spec.parallel_size) < spec.tensor_parallel_size
    ):
        advice = "Lower engine.tensor_parallel_size; pipeline_parallel_size may span nodes."
    elif spec.data_parallel_size > 1:
        advice = "Lower engine.args.data_parallel_size: its GPUs must all be on one node."
    return BatchgenError(
        f"A replica needs {_show(need)}, but no node has more than {_show(most)}.\n{advice}"
    )


def _show(resources: Resources) -> str:
    return " and ".join(
        f"{'a' if amount else 'no'} GPU of type {name.partition(':')[2]}"
        if name.startswith("accelerator_type:")
        else f"{amount:g} {name}"
        for name, amount in resources.items()
    )
