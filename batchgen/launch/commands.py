"""Describes a command as data, so that it can run here, in a child process or as a Ray job."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from batchgen import secrets
from batchgen.errors import Failure
from batchgen.pool.credentials import expansions_in
from batchgen.run.run import RunOptions
from batchgen.spec.job import Job
from batchgen.spec.resolving import RESOLVED

# Starts the line on which a child process or a Ray job prints its Outcome.
OUTCOME_MARK = "batchgen outcome: "
# A Ray job prints this line once `status` can see its run. `--detach` waits for it.
STARTED_MARK = "batchgen has started"


class Command(BaseModel):
    name: Literal["submit", "retry", "plan", "preview", "doctor"]
    job: Job | None
    later: list[Job] = []  # the rest of a chain
    address: str | None = None
    options: RunOptions = RunOptions()
    detach: bool = False
    count: int = 3  # records to preview
    environment: dict[str, str] = Field(default={}, repr=False)
    expansions: dict[str, str] = Field(default={}, repr=False)  # of `${NAME}` in the job files
    import_paths: list[str] = []
    client_versions: dict[str, str] = {}

    @property
    def jobs(self) -> list[Job]:
        if self.job is None:
            return list(self.later)
        return [self.job, *self.later]

    @property
    def engine_jobs(self) -> list[Job]:
        """Returns a job for each engine that the command uses. A cascade has two."""
        return [engine_job for job in self.jobs for engine_job in job.with_cheap_job]

    @property
    def writes_output(self) -> bool:
        return self.name in ("submit", "retry")

    @property
    def uses_jobs_api(self) -> bool:
        return (self.address or "").startswith(("http://", "https://"))

    def pack(self) -> str:
        """Returns one line of JSON, with its newline."""
        command = self.with_fields(expansions=expansions_in(*self.jobs))
        return command.model_dump_json(exclude_unset=True) + "\n"

    @classmethod
    def unpack(cls, packed: str | bytes) -> "Command":
        """From then on, this process knows the jobs' variables as if it had loaded their files."""
        command = cls.model_validate_json(packed, context=RESOLVED)
        for name, value in command.expansions.items():
            secrets.remember_expansion(name, value)
        return command

    def with_fields(self, **fields: Any) -> "Command":
        return self.model_copy(update=fields)


class Outcome(BaseModel):
    exit_code: int = 0
    result: dict[str, Any] | None = None  # a summary, a plan report, a preview or findings
    error: str | None = None
    error_type: str = "BatchgenError"
    log: str | None = None
    warning: str | None = None  # about what came after the run

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        failure = Failure.of(error)
        return cls(
            exit_code=failure.exit_code, error=failure.message, error_type=failure.error_type
        )
