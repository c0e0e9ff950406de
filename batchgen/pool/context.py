"""Holds what every Ray worker is told. It travels as an argument, which Ray shows nowhere."""

import os
import sys
from collections.abc import Mapping, Sequence

from batchgen import secrets
from batchgen.pool.credentials import expansions_in
from batchgen.spec.job import Job
from batchgen.storage import aws_keys


class Context:
    """No dataclass: Ray Data copies the fields of one into the metadata that it exports."""

    def __init__(
        self,
        job: Job,
        environment: Mapping[str, str] | None = None,
        import_paths: Sequence[str] = (),
    ) -> None:
        self.job = job
        self._environment, self._import_paths = environment or {}, import_paths
        self._expansions = expansions_in(job)

    def enter(self) -> None:
        """A Ray worker calls this before anything else."""
        aws_keys.lend(self._environment)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        sys.path.extend(path for path in self._import_paths if path not in sys.path)
        for name, value in self._expansions.items():
            secrets.remember_expansion(name, value)
        self.job.remember_secrets()
