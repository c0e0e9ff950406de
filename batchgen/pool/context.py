"""Holds what every Ray worker is told. It travels as an argument, which Ray shows nowhere."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from batchgen import secrets
from batchgen.pool.credentials import expansions_in
from batchgen.spec.job import EngineSpec, Job
from batchgen.storage import aws_keys


class Context:
    """No dataclass: Ray Data copies the fields of one into the metadata that it exports."""

    def __init__(
        self,
        job: Job,
        environment: Mapping[str, str] | None = None,
        import_paths: Sequence[str] = (),
        folder: str | None = None,
    ) -> None:
        """Only a private Ray, whose workers are on this machine, is given a `folder`."""
        self.job, self._folder, self.is_private = job, folder, folder is not None
        self._environment, self._import_paths = environment or {}, import_paths
        self._expansions = expansions_in(job)

    def with_engine(self, engine: EngineSpec) -> "Context":
        changed = copy.copy(self)
        changed.job = self.job.model_copy(update={"engine": engine})
        return changed

    def enter(self) -> Job:
        """A Ray worker that serves only this job, or holds its engine, calls this first."""
        aws_keys.lend(self._environment)
        sys.path.extend(path for path in self._import_paths if path not in sys.path)
        if self._folder:
            with suppress(OSError):
                os.chdir(self._folder)
        return self.join()

    def join(self) -> Job:
        """Returns the job with its AWS keys in its storage options, where no other job has them."""
        keys = {
            name: self._environment[name] for name in aws_keys.NAMES if name in self._environment
        }
        os.environ.update({k: v for k, v in self._environment.items() if k not in keys})
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        secrets.remember(keys)
        self.remember_secrets()
        sections = {
            name: section.model_copy(
                update={"storage_options": section.storage_options | {aws_keys.OF_JOB: keys}}
            )
            for name, section in (("input", self.job.input), ("output", self.job.output))
        }
        return self.job.model_copy(update=sections)

    def remember_secrets(self) -> None:
        for name, value in self._expansions.items():
            secrets.remember_expansion(name, value)
        self.job.remember_secrets()
