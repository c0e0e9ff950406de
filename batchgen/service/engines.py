"""Gives each batch's run a warm pool on Ray."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from batchgen.launch.session import Session
from batchgen.pool.placement import fit_together
from batchgen.pool.pool_spec import PoolSpec
from batchgen.run.runner import Pipeline, Readiness, Runner, Work
from batchgen.service.models import Models
from batchgen.spec.job import Job
from batchgen.survey.survey import Survey

if TYPE_CHECKING:
    from batchgen.pool.pools import Pools

_SMALL_INPUT_BYTES = 1 << 20


class Engines(Protocol):
    def runner(self, model: str, input_bytes: int) -> Runner: ...

    def fit_together(self, models: list[str]) -> bool: ...

    def tidy(self) -> None:
        """Releases the engines that have been idle for their `keep_warm_s`."""


class RayEngines:
    def __init__(self, session: Session, models: Models) -> None:
        """Makes each model's checks once, for all its batches."""
        self._session = session
        self._checked: dict[str, tuple[Readiness, PoolSpec]] = {}
        for name, job in models.jobs.items():
            readiness = session.check(job, Survey(job, []), None)
            self._checked[name] = readiness, session.pool_spec(job, readiness.model_revision)
        from batchgen.pool.pools import Pools

        self._pools = Pools(is_warm=True)

    @property
    def warnings(self) -> list[str]:
        return [words for readiness, _ in self._checked.values() for words in readiness.warnings]

    def runner(self, model: str, input_bytes: int) -> Runner:
        is_small = input_bytes <= _SMALL_INPUT_BYTES
        return _Runner(self._session, self._pools, *self._checked[model], is_small)

    def fit_together(self, models: list[str]) -> bool:
        placements = [self._checked[model][1].placement for model in models]
        if len(holding := [one for one in placements if one.resources]) < 2:
            return True
        return fit_together(holding, list(self._session.connect().live_nodes().values()))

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
