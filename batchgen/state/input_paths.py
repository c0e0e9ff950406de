"""Remembers where a job looks for input, for commands that are given only its output folder."""

from dataclasses import dataclass

import msgspec

from batchgen.spec.job import InputSpec
from batchgen.state.output import Output

_DOCUMENT = "_state/input.json"


@dataclass(frozen=True)
class InputPaths:
    paths: list[str]
    format: str


def remember_input(output: Output, spec: InputSpec) -> None:
    current = InputPaths(list(spec.path), spec.format)
    if stored_input(output) != current:
        output.storage.put(f"{output.url}/{_DOCUMENT}", msgspec.json.encode(current))


def stored_input(output: Output) -> InputPaths | None:
    """Returns the input paths of the latest submit, or None if none are stored."""
    return output.read(f"{output.url}/{_DOCUMENT}", InputPaths)
