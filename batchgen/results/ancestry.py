"""Opens a job together with the earlier jobs whose results it read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from batchgen.errors import BatchgenError
from batchgen.render.selection import stride_of
from batchgen.spec.job import NO_INPUT, InputSpec, OutputSpec
from batchgen.state import bitmaps
from batchgen.state.documents import JobState
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output


@dataclass(frozen=True, eq=False)
class StoredJob:
    output: Output
    state: JobState
    ledger: Ledger
    earlier: list["StoredJob"]  # those that can still be read

    @property
    def stride(self) -> int:
        """A later step's `row`, divided by this, is a position in the earlier job's part."""
        each = "item" if splits_records(self.state) else None
        return stride_of(InputSpec(path=[NO_INPUT], each=each))

    def with_earlier(self) -> list["StoredJob"]:
        """Returns this job and all that came before it."""
        return [self, *(job for earlier in self.earlier for job in earlier.with_earlier())]

    def parts_read_of(self, earlier: "StoredJob") -> dict[str, str]:
        """Returns their names by their URLs, less any that has been made anew since."""
        names = {}
        for name, part in earlier.ledger.parts.items():
            url = earlier.output.part_url(name)
            origin = self.ledger.origins.get(url)
            if origin and origin.lineage == (part.lineage or earlier.state.created_at):
                names[url] = name
        return names

    def positions_in(self, name: str) -> int:
        """Returns how many rows a part first had. A row keeps its position when others go."""
        part = self.ledger.parts[name]
        return part.tally.records + len(bitmaps.positions_in(part.removed))


def open_job(source: InputSpec | None, spec: OutputSpec) -> StoredJob:
    """`source` is the job file's input, if that is known."""
    input_options = source.storage_options if source else None
    return open_with_earlier(Output.open(spec), input_options or spec.storage_options)


def open_with_earlier(
    output: Output, storage_options: dict[str, Any], later: frozenset[str] = frozenset()
) -> StoredJob:
    """`storage_options` reach the earlier jobs. `later` are the outputs that led here."""
    state = output.require_job()
    ledger = Ledger(output)
    seen = later | {output.url}
    earlier = []
    for root in sorted({output_of_part(url) for url in ledger.origins} - seen):
        with suppress(BatchgenError):  # it may have been deleted
            found = Output.open(OutputSpec(path=root, storage_options=storage_options))
            earlier.append(open_with_earlier(found, storage_options, seen))
    return StoredJob(output, state, ledger, earlier)


def splits_records(state: JobState) -> bool:
    return "input.each" in state.settings or "input.chunk" in state.settings


def output_of_part(url: str) -> str:
    return url.rpartition("/results/")[0]
