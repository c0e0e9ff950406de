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
from batchgen.pool.credentials import words_in
from batchgen.pool.placement import Placement
from batchgen.spec.fingerprint import digest_of
from batchgen.spec.job import EngineSpec, Job
from batchgen.spec.paths import is_local
from batchgen.storage import aws_keys

# A job's worker sees to these. The engine itself never reads them.
_OF_THE_JOB = {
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
        alone = spec.model_copy(update={"replicas_per_gpu": 1, "args": args})
        placement = replace(self.placement.unshared, unfit=self.placement.unfit)
        return replace(self, context=self.context.with_engine(alone), placement=placement)


def engine_key(job: Job) -> str:
    """Returns a digest of all that decides which process is started, but the model's commit.

    The environment and batchgen's own code are the same for all the pools of one owner.
    """
    spec = job.engine
    traits = spec.traits
    words = list(words_in([spec.args, spec.command]))
    deciding: dict[str, object] = {
        "model": job.model.model_dump(),
        "model's files": model_digests.of_folders(job),
        "engine": spec.model_dump(exclude=_OF_THE_JOB),
        "engine's code": versions_of(_code_files(spec, words)),
    }
    if traits.has_direct_path:
        deciding["direct"] = job.optimize.direct
    weights = [job.model.name, *job.model.adapters.values()]
    if traits.loads_model and not all(map(is_local, weights)):
        deciding["storage options"] = job.input.storage_options
    if traits.calls_server:
        deciding["looks up labels"] = job.request.task == "classify"
    if traits.uses_aws or any("s3://" in word for word in words):
        deciding["AWS keys"] = [os.environ.get(name) for name in aws_keys.NAMES]
    if any(map(_is_relative_path, words)):
        deciding["working folder"] = os.getcwd()
    return digest_of(deciding)


def _is_relative_path(word: str) -> bool:
    return not os.path.isabs(word) and (word.startswith(".") or os.path.isdir(word))


def _code_files(spec: EngineSpec, words: list[str]) -> list[Path]:
    files = [Path(word).absolute() for word in words if word.endswith((".py", ".sh"))]
    if spec.is_custom:
        with suppress(UsageError):  # then it is installed on the nodes
            files += sources_beside(find_module(spec.type))
    return files


def sources_beside(module: Path) -> Iterator[Path]:
    """Yields a module's or a package's files, and those of the user's that it could import."""
    neighbours = [module] if "-packages" in str(module) else sorted(module.parent.iterdir())
    for path in neighbours:
        if path.suffix == ".py":
            yield path
        elif path == module or (path / "__init__.py").is_file():
            yield from sorted(path.rglob("*.py"))


def versions_of(files: list[Path]) -> list[tuple[str, int, int]]:
    found = []
    for file in files:
        with suppress(OSError):
            about = file.stat()
            found.append((str(file), about.st_size, about.st_mtime_ns))
    return found
