"""Says which engines a run needs. Runs that need the same ones share a pool."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from batchgen.engines import model_digests
from batchgen.engines.registry import find_module
from batchgen.errors import UsageError
from batchgen.pool.context import Context
from batchgen.pool.credentials import strings_in
from batchgen.pool.placement import Placement
from batchgen.spec.fingerprint import digest_of
from batchgen.spec.job import EngineSpec, Job
from batchgen.spec.paths import is_local
from batchgen.storage import aws_keys

# The engine never reads these keys of its section, so jobs that differ in them can share it.
_PER_JOB_KEYS = {
    "requests_per_minute",
    "tokens_per_minute",
    "price_per_gpu_hour",
    "price_per_million_tokens",
    "keep_warm_s",
}


@dataclass(frozen=True)
class PoolSpec:
    key: str  # see `engine_key`
    revision: str | None  # the model's commit
    context: Context
    placement: Placement

    def unshared(self) -> "PoolSpec":
        """Undoes what `replicas_per_gpu: auto` chose, so that each replica has a whole GPU."""
        if self.placement.unshared is None:
            return self
        spec = self.context.job.engine
        args = {name: value for name, value in spec.args.items() if name != "kv_cache_memory_bytes"}
        engine = spec.model_copy(update={"replicas_per_gpu": 1, "args": args})
        placement = replace(self.placement.unshared, unfit=self.placement.unfit)
        return replace(self, context=self.context.with_engine(engine), placement=placement)


def engine_key(job: Job) -> str:
    """Returns a digest of the settings and files that decide which engine is started.

    It leaves out the model's commit, which is compared separately. It also leaves out the
    environment and batchgen's own code, which are the same for all the pools of one owner.
    """
    spec = job.engine
    traits = spec.traits
    arguments = list(strings_in([spec.args, spec.command]))
    identity: dict[str, object] = {
        "model": job.model.model_dump(),
        "model's files": model_digests.of_folders(job),
        "engine": spec.model_dump(exclude=_PER_JOB_KEYS),
        "engine's code": file_versions(_code_files(spec, arguments)),
    }
    if traits.has_direct_path:
        identity["direct"] = job.optimize.direct
    weights = [job.model.name, *job.model.adapters.values()]
    if traits.loads_model and not all(map(is_local, weights)):
        identity["storage options"] = job.input.storage_options
    if traits.calls_server:
        identity["looks up labels"] = job.request.task == "classify"
    if traits.uses_aws or any("s3://" in argument for argument in arguments):
        identity["AWS keys"] = [os.environ.get(name) for name in aws_keys.NAMES]
    if any(map(_is_relative_path, arguments)):
        identity["working folder"] = os.getcwd()
    return digest_of(identity)


def _is_relative_path(argument: str) -> bool:
    return not os.path.isabs(argument) and (argument.startswith(".") or os.path.isdir(argument))


def _code_files(spec: EngineSpec, arguments: list[str]) -> list[Path]:
    scripts = [argument for argument in arguments if argument.endswith((".py", ".sh"))]
    files = [Path(script).absolute() for script in scripts]
    if spec.is_custom:
        with suppress(UsageError):  # the module is not here, so it must be installed on the nodes
            files += _sources_beside(find_module(spec.type))
    return files


def _sources_beside(module: Path) -> Iterator[Path]:
    """Yields a module's or a package's files, and those of the user's that it could import."""
    is_installed = "-packages" in str(module)  # site-packages or dist-packages
    neighbours = [module] if is_installed else sorted(module.parent.iterdir())
    for path in neighbours:
        if path.suffix == ".py":
            yield path
        elif path == module or (path / "__init__.py").is_file():
            yield from sorted(path.rglob("*.py"))


def file_versions(files: list[Path]) -> list[tuple[str, int, int]]:
    """Returns the path, size and modification time of each file that exists."""
    versions = []
    for file in files:
        with suppress(OSError):
            info = file.stat()
            versions.append((str(file), info.st_size, info.st_mtime_ns))
    return versions
