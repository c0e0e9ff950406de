"""Names the steps that came before a job in a chain, and the fields that it has from them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from batchgen.errors import BatchgenError
from batchgen.jsontext import JsonObject
from batchgen.results.ancestry import output_of_part
from batchgen.results.status import stored_summary
from batchgen.spec.job import OutputSpec
from batchgen.state.documents import Snapshot
from batchgen.state.output import Output

_DEFAULT_JOB_NAME = "job"
_ANSWER_FIELDS = ("text", "texts", "answer", "score", "probabilities")


def earlier_step_names(spec: OutputSpec, snapshots: list[Snapshot]) -> list[str]:
    """Returns them latest first, fit to begin a column's name. A step that is gone ends the list.

    A step is named after its job, or after its output folder if the job has no name of its own.
    """
    names: dict[str, str] = {}  # by the URL of the step's output
    url = _earlier_output(snapshots)
    while url and url not in names:
        name = url.rpartition("/")[2]
        snapshots = []
        with suppress(BatchgenError):
            output = Output.open(spec.model_copy(update={"path": url}))
            snapshots = output.read_all(output.snapshots, Snapshot)
            summary = stored_summary(output)
            if summary and summary.name != _DEFAULT_JOB_NAME:
                name = summary.name
        name = re.sub(r"\W+", "_", name)
        if name == "input" or name in names.values():
            name = f"{name}_{len(names) + 1}"
        names[url] = name
        url = _earlier_output(snapshots)
    return list(names.values())


def _earlier_output(snapshots: list[Snapshot]) -> str | None:
    """Returns the output of the job whose parts were added last, if any were."""
    for snapshot in reversed(snapshots):
        for group in snapshot.groups:
            for file in group:
                if file.origin:
                    return output_of_part(file.url)
    return None


class FieldFlattener:
    """Brings a row's kept fields to one level.

    In a chain, each step nests what the step before it kept under `input`. A field's depth is how
    many of those levels down it is.
    """

    def __init__(self, step_names: Sequence[str]) -> None:
        self._step_names = step_names
        self._depths: dict[str, int] = {}  # where each field was first seen

    def flatten(self, kept: JsonObject) -> JsonObject:
        """Returns the fields with those of earlier steps first."""
        if not (self._step_names and isinstance(kept.get("input"), dict)):
            return kept
        flat: JsonObject = {}
        depth = 0
        while isinstance(kept.get("input"), dict):
            level = {name: value for name, value in kept.items() if name != "input"}
            flat = self._without_clashes(level, flat, depth) | flat
            kept = kept["input"]
            depth += 1
        return self._without_clashes(kept, flat, depth) | flat

    def prefix_of(self, name: str) -> str:
        """Returns what goes in front of a flattened field whose name is taken."""
        return self._prefix(name, self._depths.get(name, 0))

    def _without_clashes(self, level: JsonObject, later: JsonObject, depth: int) -> JsonObject:
        """A field whose name a `later` step has too is named for its own step, as in `draft_text`.

        But if it is no answer, and the later step only passed it on, it is left out.
        """
        fields = {}
        for name, value in level.items():
            if name not in later:
                self._depths.setdefault(name, depth)
                fields[name] = value
            elif later[name] != value or name in _ANSWER_FIELDS:
                fields[self._prefix(name, depth) + name] = value
        return fields

    def _prefix(self, name: str, depth: int) -> str:
        if name == "id" or depth >= len(self._step_names):
            return "input_"
        return f"{self._step_names[depth]}_"
