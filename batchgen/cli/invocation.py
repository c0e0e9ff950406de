"""Writes commands that act on the same job as the one that was typed."""

import os
import shlex
from dataclasses import dataclass

from batchgen.secrets import redact


@dataclass(frozen=True)
class Invocation:
    where: str = "JOB"
    overrides: tuple[str, ...] = ()
    address: str | None = None
    later: tuple[str, ...] = ()  # the rest of a chain, to look at

    @property
    def to_look(self) -> str:
        """Returns the arguments for a command that only reads the output."""
        return self._joined([self.where, *self.later])

    @property
    def to_run(self) -> str:
        """Returns the arguments for `submit` and `retry`, which need the job file itself."""
        job = self.where if os.path.isfile(self.where) else "JOB"
        return self._joined([job], *(("--address", self.address) if self.address else ()))

    def _joined(self, where: list[str], *others: str) -> str:
        options = [word for pair in self.overrides for word in ("--set", pair)]
        return redact(shlex.join([*where, *options, *others]))
