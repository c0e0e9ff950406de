"""Reads another job's results as records, and lists its parts with the state that they are in."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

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

_PART = re.compile(r"(.*)/results/part-([^/]*)\.parquet$")
_RESULTS = re.compile(r"/results(/[^/]*)?$")
_LARGE_COLUMNS = ("embedding", "response")


class JobResults(Source):
    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        return itertools.islice(_read(file), start.row, None)

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return max(1, int(ParquetBatches(file.stream).metadata.num_rows))


def output_named_by(path: str) -> str:
    """Returns the folder that a path would lead into, if it is an output or its results."""
    return _RESULTS.sub("", path)


def open_output(url: str, spec: InputSpec) -> Output:
    return Output.open(OutputSpec(path=url, storage_options=spec.storage_options))


def is_empty_job(path: str, spec: InputSpec) -> bool:
    """Tells a finished job with no part. Raises UsageError for an unfinished one."""
    root = output_named_by(path)
    with suppress(AccessDeniedError):
        if not path.startswith(HUB) and open_output(root, spec).read_job():
            return not origins_in(root, spec)
    return False


def with_origins(files: list[InputFile], spec: InputSpec) -> list[InputFile]:
    """Marks the files that are parts of a job. Raises UsageError unless that job is finished."""
    stored = (file for file in files if not file.url.startswith(HUB))
    found = {file.url: part for file in stored if (part := _PART.match(file.url))}
    origins = {root: origins_in(root, spec) for root in {part[1] for part in found.values()}}
    return [
        replace(file, origin=origins[part[1]].get(part[2]))
        if (part := found.get(file.url))
        else file
        for file in files
    ]


def origins_in(root: str, spec: InputSpec) -> dict[str, Origin]:
    """Returns the state of each part by its name, or nothing if the folder holds no job."""
    output = open_output(root, spec)
    if (state := output.read_job()) is None:
        return {}
    ledger = Ledger(output)
    if not ledger.is_finished():
        raise UsageError(
            f"The job in {root} is not finished, so its results are not yet an input.\n"
            "Nothing was changed. Submit it again, or `batchgen wait` for it."
        )
    replacing = max((one.number for one in ledger.rounds if one.selection.truncated), default=0)
    return {
        name: Origin(
            part.lineage or state.created_at,
            part.round,
            part.removed,
            part.tally.records - part.tally.ok,
            replacing,
            takes_cut=spec.takes_cut,
            ok=part.tally.ok,
            cut=part.tally.truncated,
        )
        for name, part in ledger.parts.items()
    }


def _read(file: OpenFile) -> Iterator[RawRecord]:
    part, origin, needs = ParquetBatches(file.stream), file.file.origin, file.needs
    assert origin
    places = iter(bitmaps.positions_beside(origin.removed, part.metadata.num_rows).tolist())
    columns = [
        name
        for name in part.names
        if name not in _LARGE_COLUMNS or name in file.wanted or needs.sees_any_field
    ]
    batches: Iterator[pa.RecordBatch] = itertools.chain.from_iterable(
        part.read(group, columns) for group in range(part.metadata.num_row_groups)
    )
    for batch in batches:
        size = batch.nbytes // batch.num_rows
        cuts = parts.is_truncated(batch).to_pylist()
        for row, is_cut, place in zip(rows_of(batch, part.names), cuts, places, strict=False):
            is_wanted = (
                (origin.takes_cut or not is_cut)
                if row["status"] == Status.OK
                else needs.takes_failed
            )
            if is_wanted and row["round"] > origin.after_round:
                yield RawRecord(fields_of(row), None, place + 1, size, is_result=True)
