"""Reads another job's results as records, and lists its parts with the state that they are in."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from batchgen.errors import AccessDeniedError, UsageError
from batchgen.records import Status
from batchgen.sources.arrow_values import rows_of
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.parquet_batches import ParquetBatches
from batchgen.sources.result_fields import fields_of
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import HUB
from batchgen.state import bitmaps, parts
from batchgen.state.documents import Cursor, InputFile, Origin
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_PART = re.compile(r"(?P<root>.*)/results/part-(?P<name>[^/]*)\.parquet$")
_RESULTS = re.compile(r"/results(/[^/]*)?$")
_LARGE_COLUMNS = ("embedding", "response")


class JobResults(Source):
    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return itertools.islice(_read(file), start.row, None)

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return max(1, int(ParquetBatches(file.stream).metadata.num_rows))


def output_named_by(path: str) -> str:
    """Returns the output folder that a path means, if the path is that folder or its results."""
    return _RESULTS.sub("", path)


def open_output(url: str, spec: InputSpec) -> Output:
    return Output.open(OutputSpec(path=url, storage_options=spec.storage_options))


def is_empty_job(path: str, spec: InputSpec) -> bool:
    """Tells whether the path is a finished job with no parts. An unfinished one is a UsageError."""
    root = output_named_by(path)
    with suppress(AccessDeniedError):
        if not path.startswith(HUB) and open_output(root, spec).read_job():
            return not origins_in(root, spec)
    return False


def with_origins(files: list[InputFile], spec: InputSpec) -> list[InputFile]:
    """Marks the files that are parts of a job. Raises UsageError unless that job is finished."""
    part_matches = {}  # by URL
    for file in files:
        match = _PART.match(file.url)
        if match and not file.url.startswith(HUB):
            part_matches[file.url] = match
    roots = {match["root"] for match in part_matches.values()}
    origins = {root: origins_in(root, spec) for root in roots}

    marked = []
    for file in files:
        if match := part_matches.get(file.url):
            file = replace(file, origin=origins[match["root"]].get(match["name"]))
        marked.append(file)
    return marked


def origins_in(root: str, spec: InputSpec) -> dict[str, Origin]:
    """Returns the state of each part by its name, or nothing if the folder holds no job."""
    output = open_output(root, spec)
    state = output.read_job()
    if state is None:
        return {}
    ledger = Ledger(output)
    if not ledger.is_finished():
        raise UsageError(
            f"The job in {root} is not finished, so its results are not yet an input.\n"
            "Nothing was changed. Submit it again, or `batchgen wait` for it."
        )
    replacing = [round_ for round_ in ledger.rounds if round_.selection.may_replace_answers]
    replacing_round = replacing[-1].number if replacing else 0
    return {
        name: Origin(
            lineage=part.lineage or state.created_at,
            round=part.round,
            removed=part.removed,
            not_ok=part.tally.records - part.tally.ok,
            replacing_round=replacing_round,
            takes_cut=spec.takes_cut,
            ok=part.tally.ok,
            cut=part.tally.truncated,
        )
        for name, part in ledger.parts.items()
    }


def _read(file: OpenFile) -> Iterator[RawRecord]:
    part = ParquetBatches(file.stream)
    origin = file.file.origin
    needs = file.needs
    assert origin
    # Each row keeps the position that it had before the part lost any rows.
    positions = iter(bitmaps.positions_not_in(origin.removed, part.metadata.num_rows).tolist())
    columns = [
        name
        for name in part.names
        if name not in _LARGE_COLUMNS or name in file.wanted or needs.sees_any_field
    ]
    for group in range(part.metadata.num_row_groups):
        for batch in part.read(group, columns):
            size = batch.nbytes // batch.num_rows
            truncated = parts.is_truncated(batch).to_pylist()
            rows = rows_of(batch, part.names)
            for row, is_truncated, position in zip(rows, truncated, positions, strict=False):
                if row["status"] == Status.OK:
                    is_wanted = origin.takes_cut or not is_truncated
                else:
                    is_wanted = needs.takes_failed
                if is_wanted and row["round"] > origin.after_round:
                    yield RawRecord(fields_of(row), None, position + 1, size, is_result=True)
