"""Reads a job's rows as a data set, part by part, or in input order."""

import functools
from collections.abc import Iterator

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state import parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA
from batchgen.storage.base import in_parallel

_BATCH_ROWS = 2000


def dataset(spec: OutputSpec) -> ds.Dataset:
    output = Output.open(spec)
    output.require_job()
    paths = [entry.url.rpartition("://")[2] for entry in parts.list_parts(output).values()]
    scheme = spec.path.partition("://")[0]
    system = None if is_local(spec.path) else fsspec.filesystem(scheme, **spec.storage_options)
    return ds.dataset(paths, schema=RESULT_SCHEMA, format="parquet", filesystem=system)


def by_part(output: Output, ledger: Ledger, columns: list[str]) -> Iterator[tuple[str, pa.Table]]:
    for name in sorted(ledger.parts):
        yield name, parts.read_rows(output, name, columns)


def in_input_order(output: Output, ledger: Ledger, columns: list[str]) -> Iterator[pa.Table]:
    """Holds two windows at most. `columns` must include `source` and `row`."""

    @functools.lru_cache(maxsize=2)
    def window(names: tuple[str, ...]) -> tuple[pa.Table, pa.Array, dict[str, range]]:
        rows = pa.concat_tables(in_parallel(lambda n: parts.read_rows(output, n, columns), names))
        order = pc.sort_indices(rows, [("source", "ascending"), ("row", "ascending")])
        spans, start = {}, 0
        for found in pc.value_counts(rows["source"].take(order)).to_pylist():
            spans[found["values"]] = range(start, start := start + found["counts"])
        return rows.combine_chunks(), order, spans

    for state in sorted(ledger.files(), key=lambda state: (state.file.rank, state.file.url)):
        for manifest in state.windows:
            if names := tuple(task.name for task in manifest.tasks if task.name in ledger.parts):
                rows, order, spans = window(names)
                span = spans.get(state.file.url, range(0))
                for start in span[::_BATCH_ROWS]:
                    yield rows.take(order[start : min(span.stop, start + _BATCH_ROWS)])
