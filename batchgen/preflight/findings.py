"""Works out what a node's facts mean for a job, in plain functions."""

from dataclasses import dataclass, field
from typing import Literal

from batchgen.engines.models import ModelFacts
from batchgen.engines.vllm.settings import gpu_memory_share
from batchgen.errors import BatchgenError, UsageError
from batchgen.records import max_tokens
from batchgen.spec.job import EngineSpec, Job

# It begins the name of a short-lived file or folder with which a check tries the output.
MARKER_PREFIX = ".batchgen-"
_GIB = 1 << 30
_MIN_SHARED_MEMORY_BYTES = 1 << 30  # for a replica with parallel workers
_MAX_SUGGESTED_PARALLEL_SIZE = 16
_MEMORY_PER_WEIGHT_BYTE = 1.25  # with room for the runtime, and some cache
# With any of these, the weights may take less GPU memory than their files suggest.
_SHRINKING_ARGS = ("quantization", "cpu_offload_gb", "dtype", "load_format", "offload_group_size")


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    error_type: type[BatchgenError] = BatchgenError  # what a run raises for an error

    @classmethod
    def of(cls, check: str, error: BatchgenError) -> "Finding":
        return cls("error", check, str(error), type(error))

    @property
    def exit_code(self) -> int:
        return self.error_type.exit_code

    def as_json(self) -> dict[str, str | int]:
        return {
            "level": self.level,
            "check": self.check,
            "message": self.message,
            "exit_code": self.exit_code,
        }


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class NodeFacts:
    host: str
    versions: dict[str, str]
    shared_memory_bytes: int | None = None
    has_nvidia_device: bool = False
    driver_cuda: int | None = None  # the newest major version that the NVIDIA driver runs
    torch_cuda: int | None = None  # the major version that torch was built for
    gpus: list[Gpu] = field(default_factory=list)
    unseen_paths: list[str] = field(default_factory=list)
    has_lasting_aws_keys: bool | None = None  # None unless the node was asked
    has_cuda_compatibility: bool = False  # vLLM then loads newer libraries than the driver's
    missing_build_tools: list[str] = field(default_factory=list)

    @property
    def vllm_is_cpu_build(self) -> bool:
        return self.versions.get("vllm", "").endswith("+cpu")


def check_model(job: Job, model: ModelFacts) -> list[Finding]:
    problem = _heads_problem(job, model) or _context_problem(job, model)
    if problem:
        return [Finding("error", "model", problem, UsageError)]
    return [Finding("ok", "model", f"{job.model.name} {model.revision or ''}".strip())]


def _heads_problem(job: Job, model: ModelFacts) -> str | None:
    size = job.engine.tensor_parallel_size
    heads = model.config.get("num_attention_heads") or model.config.get("n_head")
    if not isinstance(heads, int) or heads % size == 0:
        return None
    max_size = min(heads, _MAX_SUGGESTED_PARALLEL_SIZE)
    sizes = ", ".join(str(n) for n in range(1, max_size + 1) if heads % n == 0)
    return (
        f"{job.model.name} has {heads} attention heads, which cannot be split {size} ways. "
        f"Set engine.tensor_parallel_size to one of {sizes}."
    )


def _context_problem(job: Job, model: ModelFacts) -> str | None:
    context = job.engine.args.get("max_model_len")
    # With RoPE scaling, the context may be longer than the model's positions.
    may_be_scaled = model.config.get("rope_scaling") or model.config.get("rope_parameters")
    if context is None and not may_be_scaled:
        context = model.max_length
    answer = max_tokens(job.request.params)
    if answer and isinstance(context, int) and 0 < context <= answer:
        return (
            f"max_tokens is {answer}, which leaves no room for a prompt in a context of {context}. "
            "Lower it, or raise engine.args.max_model_len."
        )
    return None


def check_versions(
    node: NodeFacts, expected: dict[str, str], whose: str = "the driver"
) -> list[Finding]:
    """`whose` names the process that has the `expected` versions."""
    findings = []
    for name in ("python", "ray", "batchgen", "vllm"):
        there = node.versions.get(name)
        here = expected.get(name)
        if there and here and _release(name, there) != _release(name, here):
            message = (
                f"{node.host} has {name} {there}, but {whose} has {here}. Install one version."
            )
            is_fatal = name == "batchgen"  # Ray itself refuses a node whose Python or Ray differs
            findings.append(Finding("error" if is_fatal else "warning", "versions", message))
    return findings


def check_aws_keys(nodes: list[NodeFacts]) -> list[Finding]:
    """Warns of the first node that has no lasting keys."""
    for node in nodes:
        if node.has_lasting_aws_keys is False:
            message = (
                f"The AWS keys are a session's, and {node.host} has none of its own to take over. "
                "The job will stop when they expire. "
                "Give the nodes a role, or use a credentials file."
            )
            return [Finding("warning", "credentials", message)]
    return []


def check_shared_paths(node: NodeFacts) -> list[Finding]:
    if not node.unseen_paths:
        return []
    # For the output, the node looked for a marker folder. The user knows only the folder above it.
    path = node.unseen_paths[0].partition(f"/{MARKER_PREFIX}")[0]
    message = (
        f"The node {node.host} does not see {path} as the driver does. "
        "Use s3:// or gs://, or a folder that every node has mounted."
    )
    return [Finding("error", "storage", message, UsageError)]


def check_vllm_node(
    spec: EngineSpec, node: NodeFacts, model: ModelFacts, gpus: float
) -> list[Finding]:
    """Checks that vLLM can start on the node. `gpus` is how many a replica reserves."""
    problem = _vllm_problem(spec, node, model, gpus)
    if problem:
        return [problem]
    findings = []
    if gpus and node.vllm_is_cpu_build:
        message = f"Ray lists GPUs on {node.host}, but it has none, so vLLM runs on its CPU."
        findings.append(Finding("warning", "gpu", message))
    shared = node.shared_memory_bytes
    if shared is not None and shared < _MIN_SHARED_MEMORY_BYTES and spec.parallel_size > 1:
        message = (
            f"/dev/shm on {node.host} holds {shared >> 20} MiB, too little for parallel workers. "
            "Start Docker with --shm-size=8g, or mount a memory-backed emptyDir there."
        )
        findings.append(Finding("error", "shared memory", message))
    return findings


def _vllm_problem(
    spec: EngineSpec, node: NodeFacts, model: ModelFacts, gpus: float
) -> Finding | None:
    def error(message: str, error_type: type[BatchgenError] = BatchgenError) -> Finding:
        return Finding("error", "gpu", message, error_type)

    if "vllm" not in node.versions:
        message = (
            f"vLLM is not installed on {node.host}. In batchgen's folder: pip install '.[vllm]'"
        )
        return Finding("error", "vllm", message, UsageError)
    if node.vllm_is_cpu_build:
        if node.has_nvidia_device and spec.device != "cpu":
            return error(
                f"{node.host} has a GPU, but its vLLM is a CPU build. Install the GPU build "
                "(pip install '.[vllm]'), or set engine.device: cpu if the CPU is what you want."
            )
        return None
    if not gpus:
        return error(
            f"The vLLM on {node.host} needs a GPU. Install a CPU build to run without.", UsageError
        )
    if node.torch_cuda is None:  # ROCm or another platform, which vLLM checks itself
        return None
    if node.driver_cuda is None:
        return error(
            f"libcuda.so.1 cannot be loaded on {node.host}. Install the NVIDIA driver, or start "
            "the container with GPU access (docker run --gpus all)."
        )
    if node.driver_cuda < node.torch_cuda and not node.has_cuda_compatibility:
        return error(
            f"The torch on {node.host} needs CUDA {node.torch_cuda}, but the driver runs only "
            f"CUDA {node.driver_cuda}. Upgrade the driver, or install a vLLM built for it."
        )
    if node.missing_build_tools:
        python = _release("python", node.versions.get("python", "3"))
        return error(
            f"{node.host} lacks {' and '.join(node.missing_build_tools)}, which vLLM needs to "
            f"start on a GPU. On Debian or Ubuntu: apt-get install gcc libc6-dev python{python}-dev"
        )
    return _weights_problem(spec, node, model)


def _weights_problem(spec: EngineSpec, node: NodeFacts, model: ModelFacts) -> Finding | None:
    if not node.gpus or not model.weight_bytes or spec.args.keys() & _SHRINKING_ARGS:
        return None
    weights = model.loaded_bytes
    gpu = max(node.gpus, key=lambda gpu: gpu.memory_bytes)
    usable = gpu.memory_bytes * gpu_memory_share(spec)
    if weights < usable * spec.parallel_size:
        return None
    if spec.sharers > 1:
        message = (
            f"The weights take {weights / _GIB:.1f} GiB, but each of {spec.sharers} "
            f"replicas gets {usable / _GIB:.1f} GiB of a {gpu.name}. "
            "Lower engine.replicas_per_gpu."
        )
        return Finding("error", "gpu memory", message, UsageError)
    size = 1
    while usable * size < weights * _MEMORY_PER_WEIGHT_BYTE:
        size *= 2
    message = (
        f"The weights take {weights / _GIB:.0f} GiB, but {spec.parallel_size} {gpu.name} "
        f"give {usable * spec.parallel_size / _GIB:.0f} GiB. It would fit on {size}: "
        "raise engine.tensor_parallel_size, or use a quantized model."
    )
    return Finding("error", "gpu memory", message, UsageError)


def _release(name: str, version: str) -> str:
    """Returns the part of a version that must match: Python's 3.11, or 0.32.0 of 0.32.0+cpu."""
    if name == "python":
        return ".".join(version.split(".")[:2])
    return version.partition("+")[0]
