"""Decides how many replicas to run and what each reserves, in plain functions."""

from dataclasses import dataclass, field, replace

from batchgen.errors import BatchgenError
from batchgen.spec.job import EngineSpec

Resources = dict[str, float]
# The kinds of node that an autoscaler may add, each with the maximum number of them.
Growth = list[tuple[Resources, int]]

ACCELERATOR_PREFIX = "accelerator_type:"
# Ray's own way to ask for a type of GPU without using any of it up.
_ACCELERATOR_SHARE = 0.001
# Ray counts a GPU in this many units.
_UNITS_PER_GPU = 10_000
# An autoscaler may have no limit, so only this many nodes of each kind are counted.
_MAX_NODES_OF_A_KIND = 1024
_UNLIMITED_REPLICAS = 1 << 30
# Keeps a quotient such as 2.9999999999 from being rounded down.
_EPSILON = 1e-9


@dataclass(frozen=True)
class Capacity:
    nodes: list[Resources]
    growth: Growth | None = field(default_factory=list)  # None if it grows by unknown kinds

    def possible_nodes(self) -> list[Resources]:
        """Returns the present nodes, and those that the autoscaler is known to be able to add."""
        nodes = list(self.nodes)
        for node, max_count in self.growth or ():
            nodes += [node] * min(max_count, _MAX_NODES_OF_A_KIND)
        return nodes


@dataclass(frozen=True)
class Placement:
    replicas: int
    resources: Resources  # of one replica
    stages: int = 1  # into how many a replica is split, if no node can hold it whole
    warning: str | None = None
    room: int | None = None  # how many replicas the cluster can ever hold, if that is known
    unfit: tuple[str, ...] = ()  # the ids of nodes on which a replica would not start
    awaits_autoscaler: bool = False  # the cluster has one, whose kinds of node are unknown
    fills_cluster: bool = False  # the job names no number, so it also takes the nodes that join
    unshared: "Placement | None" = None  # to fall back on, if `auto` chose to share GPUs

    @property
    def spans_nodes(self) -> bool:
        return self.stages > 1

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def per_node(self) -> Resources:
        """Returns what a node must have to hold a replica, or a stage of one that spans nodes."""
        resources = dict(self.resources)
        if self.spans_nodes:
            resources["GPU"] = self.gpus // self.stages
        return resources

    @property
    def resources_text(self) -> str:
        """Returns a replica's resources in words."""
        return _in_words(self.resources)

    def replicas_on(self, nodes: list[Resources]) -> int:
        """Returns how many replicas these nodes can hold."""
        return _count_fitting(self.per_node, nodes) // self.stages

    def room_on(self, nodes: dict[str, Resources]) -> int:
        """Is like `replicas_on`, but takes the nodes by id, and leaves out the unfit ones."""
        usable = [node for node_id, node in nodes.items() if node_id not in self.unfit]
        return self.replicas_on(usable)

    def fits_on(self, nodes: dict[str, Resources]) -> bool:
        return self.room_on(nodes) >= 1


def place(spec: EngineSpec, capacity: Capacity, *, vllm_is_cpu_build: bool) -> Placement:
    """Raises if the cluster can never hold a replica."""
    possible_nodes = capacity.possible_nodes()
    on_gpu = _runs_on_gpu(spec, capacity, vllm_is_cpu_build)
    resources = _replica_resources(spec, on_gpu)
    stages = 1
    if on_gpu and _may_span_nodes(spec) and not _count_fitting(resources, possible_nodes):
        stages = spec.pipeline_parallel_size
    single = Placement(1, resources, stages)

    max_room = single.replicas_on(possible_nodes)
    may_grow_further = spec.wait_for_nodes or capacity.growth is None
    if not max_room and not may_grow_further:
        raise _no_room(spec, resources, possible_nodes)

    holds_device = bool(resources.keys() - {"CPU", "memory"})
    if spec.replicas:
        replicas = spec.replicas.max
    elif holds_device:
        replicas = max(1, single.replicas_on(capacity.nodes))
    else:
        replicas = 1
    return replace(
        single,
        replicas=replicas,
        warning=_warning(spec, resources, max_room, may_grow_further),
        room=None if may_grow_further else max_room,
        fills_cluster=holds_device and not spec.replicas,
        awaits_autoscaler=capacity.growth is None and not spec.wait_for_nodes,
    )


def _runs_on_gpu(spec: EngineSpec, capacity: Capacity, vllm_is_cpu_build: bool) -> bool:
    has_gpus = any(node.get("GPU") for node in capacity.possible_nodes())
    if spec.traits.manages_gpus:
        if spec.device == "auto":
            return has_gpus or not vllm_is_cpu_build
        return spec.device == "gpu"
    if spec.base_url or spec.only_calls_server or spec.resources:
        return False
    # Any other engine gets GPUs if the job gives it a parallel size, and the cluster may have some.
    has_parallel_size = "tensor_parallel_size" in spec.model_fields_set or spec.parallel_size > 1
    return has_parallel_size and (has_gpus or capacity.growth is None)


def _replica_resources(spec: EngineSpec, on_gpu: bool) -> Resources:
    resources = dict(spec.resources)
    if on_gpu:
        units = spec.parallel_size * _UNITS_PER_GPU // spec.sharers
        resources.setdefault("GPU", units / _UNITS_PER_GPU)
    if spec.accelerator_type:
        resources[ACCELERATOR_PREFIX + spec.accelerator_type] = _ACCELERATOR_SHARE
    return resources


def _may_span_nodes(spec: EngineSpec) -> bool:
    return spec.pipeline_parallel_size > 1 and not spec.command and spec.data_parallel_size == 1


def _warning(
    spec: EngineSpec, resources: Resources, max_room: int, may_grow_further: bool
) -> str | None:
    if spec.replicas and max_room < spec.replicas.min and not may_grow_further:
        return (
            f"The cluster has room for {max_room} of {spec.replicas.min} replicas "
            f"({_in_words(resources)} each). "
            "The rest start if nodes join."
        )
    if not max_room and spec.accelerator_type:
        return (
            "No node has that type of GPU yet. KubeRay adds one only from a worker group that "
            f"declares the resource accelerator_type:{spec.accelerator_type} in rayStartParams."
        )
    return None


def fit_together(placements: list[Placement], nodes: list[Resources]) -> bool:
    """Tells whether all their replicas are sure of room, wherever Ray has put the first ones."""
    first = placements[0].resources
    are_alike = all(placement.resources == first for placement in placements)
    if are_alike and not any(placement.spans_nodes for placement in placements):
        replicas = sum(placement.replicas for placement in placements)
        return _count_fitting(first, nodes) >= replicas
    # Small replicas may be scattered so that they block a large one, unless they all take whole
    # GPUs of one node.
    total: Resources = {}
    for placement in placements:
        for name, amount in placement.resources.items():
            total[name] = total.get(name, 0) + amount * placement.replicas
    candidates = [node for node in nodes if node.keys() & total.keys()]
    take_whole_gpus = all(placement.gpus % 1 == 0 for placement in placements)
    return take_whole_gpus and len(candidates) == 1 and fits(total, candidates[0])


def fits(resources: Resources, node: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in resources.items())


def _count_fitting(resources: Resources, nodes: list[Resources]) -> int:
    """Returns how many times the nodes can hold these resources, each time on a single node."""
    if not resources:
        return _UNLIMITED_REPLICAS
    count = 0
    for node in nodes:
        count += min(_count_on_node(name, amount, node) for name, amount in resources.items())
    return count


def _count_on_node(name: str, amount: float, node: Resources) -> int:
    available = node.get(name, 0)
    if name == "GPU" and amount < 1:  # a part of a GPU must fit inside one GPU
        return int(available) * int(1 / amount + _EPSILON)
    return int(available / amount + _EPSILON)


def _no_room(spec: EngineSpec, resources: Resources, nodes: list[Resources]) -> BatchgenError:
    largest: Resources = {}
    for name in resources:
        largest[name] = max((node.get(name, 0) for node in nodes), default=0)
    max_gpus = largest.get("GPU")  # None if a replica needs none
    manages_gpus = spec.traits.manages_gpus
    if manages_gpus and max_gpus == 0:
        advice = (
            "Run it where there is a GPU, or install a CPU build of vLLM. "
            "If nodes will join later, set engine.wait_for_nodes: true."
        )
    elif manages_gpus and max_gpus is not None and max_gpus < spec.tensor_parallel_size:
        advice = "Lower engine.tensor_parallel_size; pipeline_parallel_size may span nodes."
    elif spec.data_parallel_size > 1:
        advice = "Lower engine.args.data_parallel_size: its GPUs must all be on one node."
    else:
        advice = (
            "Ask for less, or add a node. "
            "If nodes will join later, set engine.wait_for_nodes: true."
        )
    lack = f"more than {_in_words(largest)}"
    if spec.accelerator_type and not largest[ACCELERATOR_PREFIX + spec.accelerator_type]:
        lack = "that type of GPU"
    return BatchgenError(
        f"A replica needs {_in_words(resources)}, but no node has {lack}.\n{advice}"
    )


def _in_words(resources: Resources) -> str:
    phrases = []
    for name, amount in resources.items():
        if name.startswith(ACCELERATOR_PREFIX):
            phrases.append(f"a GPU of type {name.removeprefix(ACCELERATOR_PREFIX)}")
        else:
            phrases.append(f"{amount:g} {name}")
    return " and ".join(phrases)
