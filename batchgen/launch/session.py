"""Chooses where a command's work runs: in this process, on a Ray of its own, or on another."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from batchgen import signals
from batchgen.errors import BatchgenError, UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.launch import warm
from batchgen.launch.private_ray import private_ray
from batchgen.launch.slurm import allocation
from batchgen.launch.slurm.cluster import slurm_ray
from batchgen.pool import credentials, in_process
from batchgen.pool.context import Context
from batchgen.pool.placement import Placement, Resources
from batchgen.pool.pool_spec import PoolSpec, engine_key
from batchgen.preflight.checks import Preflight, ThisMachine
from batchgen.records import Record
from batchgen.run.runner import Pipeline, Readiness, Work
from batchgen.sources.files import SMALL_INPUT_BYTES
from batchgen.spec.job import EngineSpec, Job
from batchgen.storage import aws_keys
from batchgen.survey.survey import Survey

# Ray reads these when it is imported.
RAY_ENVIRONMENT = {
    # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray Data would ask the autoscaler for a replica more than the pool has. With these it asks for
    # nothing, and nodes are added only for the replicas that wait for one.
    "RAY_DATA_CLUSTER_AUTOSCALER": "V2",
    "RAY_DATA_CLUSTER_SCALING_UP_UTIL_THRESHOLD": "inf",
}

_COMMANDS_WITH_ENGINES = ("submit", "retry", "preview")
_CONNECT_TIMEOUT_S = 10


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


class Owner(Protocol):
    """Holds Ray and the pools. It is this process, or a warm owner that is called over a socket."""

    def live_nodes(self) -> dict[str, Resources]: ...

    def expect(self, keys: list[str]) -> None:
        """Takes the engine keys of a chain's next step, and of those after it."""

    def start(self, pool_spec: PoolSpec, work: Work) -> AbstractContextManager[Pipeline]: ...

    def preview(
        self, pool_spec: PoolSpec, records: list[Record]
    ) -> Iterator[list[JsonObject] | None]: ...


class _Settled(NamedTuple):
    placement: Placement
    engine: EngineSpec


def _engine_keys(steps: list[Job]) -> list[str]:
    return [engine_key(job) for step in steps for job in step.with_cheap_job]


class Session(ExitStack):
    """Starts Ray only once something needs it. A process has one, and exits when it is closed."""

    def __init__(
        self,
        address: str | None,
        command: str = "submit",
        keeps_warm: bool = False,
        *,
        needs_nodes: bool = True,
    ) -> None:
        """Without `needs_nodes`, it keeps to this machine even in a Slurm allocation."""
        super().__init__()
        self._command = command
        self._keeps_warm = keeps_warm
        if not address and is_ray_job():
            address = "auto"
        self._address = address or None
        self._starts_slurm_nodes = needs_nodes and not address and allocation.spans_machines()
        self._node_warnings: list[str] = []
        self._owner: Owner | None = None
        # What the latest checks settled: for a cascade's cheap model, and for any other.
        self._settled: dict[bool, _Settled] = {}
        self._steps: list[Job] = []  # a chain's current step, and those after it

    @property
    def is_private(self) -> bool:
        """Tells whether all the work runs on this machine."""
        return self._address is None and not self._starts_slurm_nodes

    @property
    def shares_environment(self) -> bool:
        return self._address is None

    def connect(self) -> Owner:
        self._find_warm_owner()
        if self._owner is None:
            self._start_ray()
            from batchgen.pool.owner import RayOwner

            self._owner = RayOwner()
        return self._owner

    def context(self, job: Job) -> Context:
        self.connect()
        import_paths = []
        if job.engine.is_custom:
            import_paths = [os.path.abspath(path) for path in sys.path]
        variables = credentials.for_workers(job, self._command)
        if self._address:
            return Context(job, variables, import_paths)
        # The workers of a Ray that this process starts get its AWS keys, home and working folder.
        variables |= {name: os.environ[name] for name in aws_keys.NAMES if name in os.environ}
        variables["HOME"] = str(Path.home())
        return Context(job, variables, import_paths, folder=os.getcwd())

    def check(self, job: Job, survey: Survey, model_revision: str | None) -> Readiness:
        link = ThisMachine() if self._can_run_in_process(job) else self
        preflight = Preflight(link, job)
        warnings = []
        for finding in preflight.run(survey, model_revision):
            if finding.level == "error":
                raise finding.error_type(finding.message)
            if finding.level == "warning":
                warnings.append(finding.message)
        placement = preflight.placement
        if self._starts_slurm_nodes:
            placement = self._away_from_head(placement)
        self._settled[job.is_cheap_job] = _Settled(placement, preflight.engine)
        warnings += self._node_warnings
        return Readiness(preflight.model.revision, warnings, preflight.versions)

    def refuse_misuse_of_slurm(self) -> None:
        if self._address is None:
            allocation.refuse_several_tasks()
        if self._starts_slurm_nodes and self._keeps_warm:
            raise UsageError(
                "--keep-warm (engine.keep_warm_s) does not work across the nodes of a Slurm "
                "allocation.\nNothing was changed. Leave it out, or set it to 0. The steps of a "
                "chain share their engines without it."
            )

    def begin_step(self, job: Job, later: list[Job]) -> None:
        """Engines are kept for the steps that will need them, and for no others."""
        self._steps = [job, *later]
        if self._owner:
            self._owner.expect(_engine_keys(self._steps))

    def start(self, work: Work) -> AbstractContextManager[Pipeline]:
        if self._can_run_in_process(work.job) and work.input_bytes <= SMALL_INPUT_BYTES:
            return in_process.start(work)
        pool_spec = self.pool_spec(work.job, work.model_revision, work.next_job)
        return self.connect().start(pool_spec, replace(work, job=pool_spec.context.job))

    def preview(self, job: Job, revision: str | None, records: list[Record]) -> list[JsonObject]:
        if self._can_run_in_process(job):
            polls = in_process.preview(job, revision, records)
        else:
            polls = self.connect().preview(self.pool_spec(job, revision), records)
        for rows in polls:
            signals.check()
            if rows is not None:
                return rows
        return []

    def pool_spec(self, job: Job, revision: str | None, next_job: Job | None = None) -> PoolSpec:
        """Uses the placement and the engine's settings that the latest `check` chose.

        The engine of `next_job` is kept for this run's next pass.
        """
        steps = self._steps
        if job.main_job.cascade:  # its passes are like steps of their own
            passes = [job, next_job] if next_job else [job]
            keys = [*map(engine_key, passes), *_engine_keys(steps[1:])]
        else:
            keys = _engine_keys(steps)
        self.connect().expect(keys)
        placement, engine = self._settled.get(job.is_cheap_job, (Placement(1, {}), job.engine))
        if self.is_private and placement.resources:
            warm.free_devices(except_owner=self._owner)
        settled = job.model_copy(update={"engine": engine})
        return PoolSpec(engine_key(job), revision, self.context(settled), placement)

    def _away_from_head(self, placement: Placement) -> Placement:
        """A replica that reserves nothing could land on the head, which may be a login node."""
        nodes = self.connect().live_nodes()
        heads = [node_id for node_id, resources in nodes.items() if not resources.get("CPU")]
        return replace(placement, unfit=(*placement.unfit, *heads))

    def _can_run_in_process(self, job: Job) -> bool:
        """A warm owner goes first, so that the job shares its engines with the others there."""
        if not (self.is_private and job.engine.is_one_client):
            return False
        self._find_warm_owner()
        return not isinstance(self._owner, warm.WarmOwner)

    def _find_warm_owner(self) -> None:
        if self._owner is None and self.is_private and self._command in _COMMANDS_WITH_ENGINES:
            self._owner = warm.connect(may_start=self._keeps_warm)

    def _start_ray(self) -> None:
        os.environ.update(RAY_ENVIRONMENT)
        with signals.deferred():
            try:
                if self._starts_slurm_nodes:
                    self._node_warnings = self.enter_context(slurm_ray())
                elif self._address is None:
                    self.enter_context(private_ray())
                else:
                    self._join(self._address)
            except (OSError, RuntimeError, ValueError) as error:
                where = f"reach Ray at {self._address}" if self._address else "start Ray"
                raise BatchgenError(f"Cannot {where}. {describe(error)}") from None

    def _join(self, address: str) -> None:
        import ray
        from ray._private import utils

        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would keep trying for minutes
            endpoint = (host.strip("[]"), int(port))
            socket.create_connection(endpoint, timeout=_CONNECT_TIMEOUT_S).close()
        # Ray would list the whole command line, in which --set may carry a secret.
        utils.get_entrypoint_name = lambda: f"batchgen {self._command}"
        ray.init(address=address)
