"""Defines an engine. It takes OpenAI request bodies, and gives responses or typed errors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from batchgen.engines.seeds import random_seed
from batchgen.errors import Misconfigured as Misconfigured
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Request
from batchgen.spec.job import EngineSpec, Job, ModelSpec

DEFAULT_CONCURRENCY = 64
DEFAULT_REQUEST_TIMEOUT_S = 3600.0


class TryAgain(Exception):
    """The request failed, but a retry may work. It uses an attempt if the engine is healthy."""

    def __init__(
        self,
        message: str,
        retry_after: float | None = None,
        code: ErrorCode = ErrorCode.SERVER_ERROR,
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.code = code


class SlowDown(Exception):
    """The engine is overloaded. It never counts as an attempt."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineDied(Exception):
    """The engine is gone, and will be restarted. Any request in flight may have killed it."""


class DirectResponse(JsonObject):
    """Marks a response that came by vLLM's direct path. The summary counts these."""


@dataclass(frozen=True)
class EngineConfig:
    job: Job
    model_revision: str | None = None  # the commit that the job is pinned to
    spans_nodes: bool = False  # whether the replica's GPUs are on several nodes
    # Each start has its own seed. Read it in `start`: it may be replaced after `__init__`.
    seed: int = field(default_factory=random_seed)

    @property
    def model(self) -> ModelSpec:
        return self.job.model

    @property
    def engine(self) -> EngineSpec:
        return self.job.engine


class Engine(ABC):
    """One instance is started once and stopped once, all on one event loop."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config

    async def reserve(self) -> list[str]:
        """Waits for devices on other nodes, if it needs any, and returns those nodes' ids."""
        return []

    async def start(self) -> None:  # noqa: B027
        """Loads the model or connects. Raises TryAgain if a later start may succeed."""

    @abstractmethod
    async def send(self, request: Request) -> JsonObject:
        """Returns the response body.

        Raises InvalidRecord, TryAgain, SlowDown, EngineDied or Misconfigured.
        """

    async def stop(self) -> None:  # noqa: B027
        """Frees everything. It is also called after the engine dies, or fails to start."""

    def capacity(self) -> int:
        """Returns how many requests to keep in flight now."""
        return self.config.engine.max_concurrency or DEFAULT_CONCURRENCY

    def progress(self) -> int | None:
        """Returns a number that changes with every token, or None if tokens cannot be seen."""
        return None

    def queued(self) -> int | None:
        """Returns how many requests wait inside the engine, or None if that is unknown."""
        return None

    def cache_tokens(self) -> int | None:
        """Returns how many tokens its prefix cache holds, or None if that is unknown."""
        return None

    def recomputed_tokens(self) -> int:
        """Returns how many tokens it has computed a second time, for lack of room in its cache."""
        return 0

    def summary_warnings(self, job: Job) -> list[str]:
        """Returns sentences for that job's summary. Several jobs may share the engine."""
        return []
