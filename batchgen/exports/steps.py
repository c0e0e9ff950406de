"""Finds the names of the jobs that came before one in a chain."""

import re
from contextlib import suppress

from batchgen.errors import BatchgenError
from batchgen.results.ancestry import output_of_part
from batchgen.results.status import stored_summary
from batchgen.spec.job import OutputSpec
from batchgen.state.documents import Snapshot
from batchgen.state.output import Output


def earlier_steps(spec: OutputSpec, snapshots: list[Snapshot]) -> list[str]:
    """Returns them latest first, as parts of column names. One that is gone ends the list."""
    names: dict[str, str] = {}
    while (root := _earlier_output(snapshots)) and root not in names:
        name, snapshots = root.rpartition("/")[2], []
        with suppress(BatchgenError):
            output = Output.open(spec.model_copy(update={"path": root}))
            snapshots = output.read_all(output.snapshots, Snapshot)
            if (summary := stored_summary(output)) and summary.name != "job":  # the default
                name = summary.name
        name = re.sub(r"\W+", "_", name)
        names[root] = f"{name}_{len(names) + 1}" if name in (*names.values(), "input") else name
    return list(names.values())


def _earlier_output(snapshots: list[Snapshot]) -> str | None:
    files = (file for one in reversed(snapshots) for group in one.groups for file in group)
    return next((output_of_part(file.url) for file in files if file.origin), None)
