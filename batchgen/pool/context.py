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
    """It holds secrets, so it is not a dataclass: Ray Data exports a dataclass's fields."""

    def __init__(
        self,
        job: Job,
        environment: Mapping[str, str] | None = None,
        import_paths: Sequence[str] = (),
        folder: str | None = None,
    ) -> None:
        """Only a Ray that batchgen has started is given a `folder`."""
        self.job = job
        self.is_private = folder is not None
        self._folder = folder
        self._environment = environment or {}
        self._import_paths = import_paths
        self._expansions = expansions_in(job)

    def with_engine(self, engine: EngineSpec) -> "Context":
        changed = copy.copy(self)
        changed.job = self.job.model_copy(update={"engine": engine})
        return changed

    def enter(self) -> Job:
        """Gives the whole process the job's AWS keys, import paths and folder, and then joins.

        A Ray worker that serves only this job, or holds its engine, calls this first.
        """
        aws_keys.lend(self._environment)
        sys.path.extend(path for path in self._import_paths if path not in sys.path)
        if self._folder:
            with suppress(OSError):
                os.chdir(self._folder)
        return self.join()

    def join(self) -> Job:
        """Sets the job's variables, but not its AWS keys, since other jobs may share this process.

        Returns the job with those keys in its own storage options.
        """
        environment = self._environment
        keys = {name: environment[name] for name in aws_keys.NAMES if name in environment}
        others = {name: value for name, value in environment.items() if name not in keys}
        os.environ.update(others)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        secrets.remember(keys)
        self.remember_secrets()
        sections = {}
        for name, section in (("input", self.job.input), ("output", self.job.output)):
            options = section.storage_options | {aws_keys.JOB_KEYS_OPTION: keys}
            sections[name] = section.model_copy(update={"storage_options": options})
        return self.job.model_copy(update=sections)

    def remember_secrets(self) -> None:
        for name, value in self._expansions.items():
            secrets.remember_expansion(name, value)
        self.job.remember_secrets()
