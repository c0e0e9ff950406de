"""Gives each batch's run a warm pool on Ray."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from batchgen.launch.session import Session
from batchgen.pool.placement import fit_together
from batchgen.pool.pool_spec import PoolSpec
from batchgen.run.runner import Pipeline, Readiness, Runner, Work
from batchgen.service.models import Models
from batchgen.spec.job import Job
from batchgen.survey.survey import Survey

if TYPE_CHECKING:
    from batchgen.pool.pools import Pools

# The service reads an input of up to this size itself, which is quicker than a Ray task.
_SMALL_INPUT_BYTES = 1 << 20


class Engines(Protocol):
    def runner(self, model: str, input_bytes: int) -> Runner: ...

    def fit_together(self, models: list[str]) -> bool: ...

    def is_loaded(self, model: str) -> bool: ...

    def tidy(self) -> None:
        """Releases the engines that have been idle for their `keep_warm_s`."""


class _CheckedModel(NamedTuple):
    readiness: Readiness
    pool_spec: PoolSpec


class RayEngines:
    def __init__(self, session: Session, models: Models) -> None:
        """Makes each model's checks once, for all its batches."""
        self._session = session
        self._checked: dict[str, _CheckedModel] = {}
        for name, job in models.jobs.items():
            readiness = session.check(job, Survey(job, []), None)
            pool_spec = session.pool_spec(job, readiness.model_revision)
            self._checked[name] = _CheckedModel(readiness, pool_spec)
        # This imports Ray, which must come after the session has set Ray's variables.
        from batchgen.pool.pools import Pools

        self._pools = Pools(is_warm=True)

    @property
    def warnings(self) -> list[str]:
        warnings = []
        for checked in self._checked.values():
            warnings += checked.readiness.warnings
        return warnings

    def runner(self, model: str, input_bytes: int) -> Runner:
        checked = self._checked[model]
        return _Runner(
            session=self._session,
            pools=self._pools,
            readiness=checked.readiness,
            pool_spec=checked.pool_spec,
            is_small=input_bytes <= _SMALL_INPUT_BYTES,
        )

    def fit_together(self, models: list[str]) -> bool:
        placements = [self._checked[model].pool_spec.placement for model in models]
        reserving = [placement for placement in placements if placement.resources]
        if len(reserving) < 2:
            return True
        nodes = self._session.connect().live_nodes()
        return fit_together(reserving, list(nodes.values()))

    def is_loaded(self, model: str) -> bool:
        pools = [pool for pool in self._pools.current if pool.executions and not pool.is_lost]
        return any(pool.spec.context.job.model.name == model for pool in pools)

    def tidy(self) -> None:
        self._pools.tidy()


@dataclass(frozen=True)
class _Runner:
    session: Session
    pools: "Pools"
    readiness: Readiness
    pool_spec: PoolSpec
    is_small: bool

    def check(self, job: Job, survey: Survey, model_revision: str | None) -> Readiness:
        return self.readiness

    def start(self, work: Work) -> AbstractContextManager[Pipeline]:
        from batchgen.pool.pipeline import RayPipeline

        job = work.job.model_copy(update={"engine": self.pool_spec.context.job.engine})
        pool_spec = replace(
            self.pool_spec, revision=work.model_revision, context=self.session.context(job)
        )
        return RayPipeline(self.pools, pool_spec, replace(work, job=job), reads_here=self.is_small)
