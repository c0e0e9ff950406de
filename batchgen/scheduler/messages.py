"""Defines what the scheduler, the replicas and the driver tell each other."""

from dataclasses import dataclass, field
from typing import Literal

from batchgen.errors import Failure
from batchgen.results.summary import ReplicaStatus
from batchgen.state.documents import Manifest, TaskRef
from batchgen.state.spending import Spending
from batchgen.state.tally import PartInfo, Tally

# The three measures of a replica's speed, each per second: the work that the whole replica does,
# the work that is done for one request, and the engine's steps.
Rate = Literal["replica", "request", "steps"]


@dataclass(frozen=True)
class Assignment:
    """Gives a replica its next task."""

    task: TaskRef
    deaths: int = 0  # how many replicas have died while they ran it, in this run
    was_reserved: bool = False  # for this replica, so what it has read ahead is still current
    ahead: list[TaskRef] = field(default_factory=list)  # the replica's reserved tasks, in order


@dataclass(frozen=True)
class Report:
    """Describes a replica's state. Each report replaces the one before."""

    status: ReplicaStatus
    unpublished: dict[str, Tally] = field(default_factory=dict)  # for each task that it runs
    latency_s: float = 0  # the mean over its latest requests, those in flight included
    stalled_s: float = 0  # how long it has held requests, with no answer and no token
    spent: Spending = field(default_factory=Spending)  # since it started
    in_flight: Spending = field(default_factory=Spending)  # an estimate, for unanswered requests
    starting_s: float | None = None  # how long its engine has been starting, if it is
    nodes: tuple[str, ...] = ("",)  # Ray's ids: its own node's, and those that its engine spans
    rates: dict[Rate, float] = field(default_factory=dict)
    printed: str = ""  # by the job's program, since the report before
    warnings: list[str] = field(default_factory=list)  # of its engine


@dataclass(frozen=True)
class Reply:
    """Answers a report."""

    dropped: list[str]  # those of its tasks that others have finished or taken over
    ready_replicas: int
    next_report_s: float
    driver_silent_s: float
    spent: Spending  # by the whole job, in all its runs


@dataclass
class StatusUpdate:
    """Tells the driver what has happened since the last update, and how things stand."""

    manifests: list[Manifest] = field(default_factory=list)
    parts: dict[str, PartInfo] = field(default_factory=dict)
    replicas: list[ReplicaStatus] = field(default_factory=list)
    unpublished: dict[str, Tally] = field(default_factory=dict)
    restarts: int = 0
    open_tasks: int = 0  # that wait or run
    is_finished: bool = False  # every task has been reported done
    failure: Failure | None = None
    no_replica_starts: bool = False  # the failure is that no replica could start its engine
    waiting_for: str | None = None
    printed: str = ""
    warnings: set[str] = field(default_factory=set)
    failed_starts: list[tuple[str, Failure]] = field(default_factory=list)  # each with its node
    spent: Spending = field(default_factory=Spending)
    in_flight: Spending = field(default_factory=Spending)
