"""Writes commands that act on the same job as the one that was typed."""

import os
import shlex
from dataclasses import dataclass

from batchgen.secrets import redact


@dataclass(frozen=True)
class Invocation:
    where: str = "JOB"  # a job file or an output folder
    overrides: tuple[str, ...] = ()
    address: str | None = None
    later: tuple[str, ...] = ()  # the rest of a chain

    @property
    def status_arguments(self) -> str:
        """Returns the arguments for `status` and `wait`, which only read the output."""
        return redact(shlex.join([self.where, *self.later, *self._set_options()]))

    @property
    def submit_arguments(self) -> str:
        """Returns the arguments for `submit` and `retry`, which need the job file itself."""
        job = self.where if os.path.isfile(self.where) else "JOB"
        arguments = [job, *self._set_options()]
        if self.address:
            arguments += ["--address", self.address]
        return redact(shlex.join(arguments))

    def _set_options(self) -> list[str]:
        options = []
        for override in self.overrides:
            options += ["--set", override]
        return options
