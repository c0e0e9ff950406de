"""Holds what every Ray worker is told. It travels as an argument, which Ray shows nowhere."""

import os
import sys
from dataclasses import dataclass, field

from batchgen.spec.job import Job
from batchgen.storage import aws_keys

_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "HF_TOKEN",
    "HF_ENDPOINT",
)


@dataclass(frozen=True)
class Context:
    job: Job
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    import_paths: list[str] = field(default_factory=list)

    def enter(self) -> None:
        """A Ray worker calls this before anything else."""
        aws_keys.lend(self.environment)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        sys.path.extend(path for path in self.import_paths if path not in sys.path)
        self.job.remember_secrets()


def credentials(job: Job) -> dict[str, str]:
    """Returns the variables of this process that the job's readers and replicas may need."""
    names = (*_CREDENTIALS, *job.secret_variables)
    return {name: os.environ[name] for name in names if name in os.environ}
