"""Connects this process to Ray, once something needs it."""

import os
import socket
import sys
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from batchgen.errors import BatchgenError, describe
from batchgen.jsontext import JsonObject
from batchgen.launch import signals
from batchgen.launch.private_ray import private_ray
from batchgen.pool import credentials
from batchgen.pool.context import Context
from batchgen.pool.placement import Placement
from batchgen.preflight.checks import Preflight
from batchgen.records import Record
from batchgen.run.runner import Pipeline, Readiness, Work
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile

if TYPE_CHECKING:
    from batchgen.pool.pipeline import RayPipeline

# Ray reads these when it is imported.
RAY_ENVIRONMENT = {
    # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray Data would ask the autoscaler for a replica more than the pool has. With these it asks for
    # nothing, and nodes are added only for the replicas that wait for one.
    "RAY_DATA_CLUSTER_AUTOSCALER": "V2",
    "RAY_DATA_CLUSTER_SCALING_UP_UTIL_THRESHOLD": "inf",
}


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


class Session(ExitStack):
    """Runs the driver's work on Ray. A process has one, and exits when it is closed."""

    def __init__(self, address: str | None, command: str = "submit") -> None:
        super().__init__()
        self._command = command
        self._address = address or ("auto" if is_ray_job() else None)
        self._restore: dict[str, str] | None = None
        self.placement = Placement(1, {})
        self._pipelines: list[RayPipeline] = []

    @property
    def is_private(self) -> bool:
        return self._address is None

    def connect(self) -> None:
        if self._restore is not None:
            return
        os.environ.update(RAY_ENVIRONMENT)
        with signals.deferred():
            try:
                if self._address is None:
                    self._restore = self.enter_context(private_ray())
                else:
                    self._join(self._address)
                    self._restore = {}
            except (OSError, RuntimeError, ValueError) as error:
                where = f"reach Ray at {self._address}" if self._address else "start Ray"
                raise BatchgenError(f"Cannot {where}. {describe(error)}") from None

    def context(self, job: Job) -> Context:
        self.connect()
        paths = list(sys.path) if job.engine.is_custom else []
        variables = credentials.for_workers(job, self._command) | (self._restore or {})
        return Context(job, variables, paths)

    def check(self, job: Job, files: list[InputFile], model_revision: str | None) -> Readiness:
        preflight = Preflight(self, job)
        findings = []
        for finding in preflight.run(files, model_revision):
            if finding.level == "error":
                raise finding.error_type(finding.message)
            findings.append(finding)
        self.placement = preflight.placement
        warnings = [finding.message for finding in findings if finding.level == "warning"]
        return Readiness(preflight.model.revision, warnings, preflight.versions)

    def start(self, work: Work) -> AbstractContextManager[Pipeline]:
        context = self.context(work.job)
        from batchgen.pool.pipeline import RayPipeline

        self._pipelines.append(pipeline := RayPipeline(context, work, self.placement))
        return pipeline

    def preview(self, job: Job, revision: str | None, records: list[Record]) -> list[JsonObject]:
        context = self.context(job)
        from batchgen.pool.preview import preview

        return preview(context, revision, self.placement, records)

    def begin_step(self, job: Job, later: list[Job]) -> None:
        """Lets one job's replicas end before the next job's ask for their GPUs."""
        while self._pipelines:
            self._pipelines.pop().wait_until_gone()

    def _join(self, address: str) -> None:
        import ray
        from ray._private import utils

        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # Ray would list the whole command line, in which --set may carry a secret.
        utils.get_entrypoint_name = lambda: f"batchgen {self._command}"
        ray.init(address=address)
