"""Opens a job together with the earlier jobs whose results it read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from batchgen.errors import BatchgenError
from batchgen.render.selection import rows_per_result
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
    earlier: list["StoredJob"]  # the jobs whose results it read, if they can still be opened

    @property
    def stride(self) -> int:
        """This job's `row`, divided by the stride, is a position in the earlier job's part."""
        # The job file is not stored, and the stride depends only on whether records are split.
        each = "item" if splits_records(self.state) else None
        return rows_per_result(InputSpec(path=[NO_INPUT], each=each))

    def with_earlier(self) -> list["StoredJob"]:
        """Returns this job and all that came before it."""
        jobs = [self]
        for earlier in self.earlier:
            jobs += earlier.with_earlier()
        return jobs

    def parts_read_from(self, earlier: "StoredJob") -> dict[str, str]:
        """Returns the names of the earlier job's parts that this job read, by their URLs.

        A part that has been made anew since then is left out, because its rows are other rows.
        """
        names = {}
        for name, part in earlier.ledger.parts.items():
            url = earlier.output.part_url(name)
            origin = self.ledger.origins.get(url)
            lineage = part.lineage or earlier.state.created_at
            if origin and origin.lineage == lineage:
                names[url] = name
        return names

    def original_row_count(self, part_name: str) -> int:
        """Returns how many rows a part first had. A row keeps its position when others go."""
        part = self.ledger.parts[part_name]
        return part.tally.records + len(bitmaps.positions_in(part.removed))


def open_job(source: InputSpec | None, spec: OutputSpec) -> StoredJob:
    """`source` is the job file's input, if that is known."""
    input_options = source.storage_options if source else None
    return open_with_earlier(Output.open(spec), input_options or spec.storage_options)


def open_with_earlier(
    output: Output, storage_options: dict[str, Any], later_urls: frozenset[str] = frozenset()
) -> StoredJob:
    """Opens the earlier jobs with `storage_options`.

    `later_urls` are the outputs that led here. They are not opened again, so a cycle ends.
    """
    state = output.require_job()
    ledger = Ledger(output)
    visited = later_urls | {output.url}
    earlier_urls = {output_of_part(part_url) for part_url in ledger.origins}
    earlier = []
    for url in sorted(earlier_urls - visited):
        with suppress(BatchgenError):  # it may have been deleted
            earlier_output = Output.open(OutputSpec(path=url, storage_options=storage_options))
            earlier.append(open_with_earlier(earlier_output, storage_options, visited))
    return StoredJob(output, state, ledger, earlier)


def splits_records(state: JobState) -> bool:
    """Tells whether the job makes pieces of a record: its items, or its chunks."""
    return "input.each" in state.settings or "input.chunk" in state.settings


def output_of_part(url: str) -> str:
    return url.rpartition("/results/")[0]
