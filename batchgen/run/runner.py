"""Defines what the driver needs of whatever runs the work. Ray Data provides it, or threads do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from batchgen.scheduler.messages import StatusUpdate
from batchgen.scheduler.starts import StartRules
from batchgen.spec.job import Job
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.preparation import WorkItem
from batchgen.state.spending import Spending
from batchgen.survey.survey import Survey

# How long replicas get to save their results. Ray Jobs allows 3 s between SIGTERM and SIGKILL.
SAVE_S = 2.0


@dataclass(frozen=True)
class Work:
    """Describes one pass over what is left of a job."""

    job: Job
    model_revision: str | None
    lease: int
    scope: Scope
    tasks: list[TaskRef]
    expects_tasks: bool  # more will come from the input
    spent: Spending = field(default_factory=Spending)  # by the job so far
    reads_only: bool = False  # tasks are made, and none is handed out
    pass_number: int = 0  # in this run
    input_bytes: float = 0  # about how much of the input the pass has to read or to answer
    next_job: Job | None = None  # whose engine the run needs after this pass, if it needs one

    def start_rules(self, expected: int | None = None) -> StartRules:
        """Replicas that share a GPU load one by one, so the timeout grows with their number."""
        spec = self.job.engine
        return StartRules(spec.start_timeout_s * spec.sharers, expected, self.pass_number)


@dataclass(frozen=True)
class Readiness:
    """Holds what `Runner.check` found out."""

    model_revision: str | None = None
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


class Pipeline(Protocol):
    """Runs the readers and the replicas of one pass, around one scheduler."""

    def start_replicas(self) -> None: ...

    def prepare(self, items: list[WorkItem]) -> None:
        """Starts the readers and merges. Their manifests then arrive in the updates."""

    def close_input(self) -> None:
        """Says that no more tasks will come."""

    def updates(self) -> Iterator[StatusUpdate]: ...

    def stop(self) -> Spending | None:
        """Has the replicas save their results. Returns what the job has spent, if it is known."""


class Runner(Protocol):
    def check(self, job: Job, survey: Survey, model_revision: str | None) -> Readiness:
        """Raises if the job cannot run here. Fetches no weights."""

    def start(self, work: Work) -> AbstractContextManager[Pipeline]:
        """Starts a pass. Leaving the context frees the GPUs."""
