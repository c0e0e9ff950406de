"""Reads a job's rows as a data set, part by part, or in input order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from batchgen.results import sorting
from batchgen.sources.parquet_batches import BATCH_BYTES, ParquetBatches
from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state import bitmaps, dropping, parts, tables, upgrade
from batchgen.state.documents import TaskRef, snapshot_of
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import bucket_for

REQUEST = "the request"  # a column that is joined on from the tasks
# These columns may be asked for too. They say how a later step knows a row.
PART = "the part"
POSITION = "the position"
MAX_ROWS_IN_FILE = 1 << 38  # which leaves room for 33 million files in 64 bits
_ORDER = "order"


def dataset(spec: OutputSpec) -> ds.Dataset:
    output = Output.open(spec)
    schema = parts.stored_schema(output)
    paths = [entry.url.rpartition("://")[2] for entry in parts.list_parts(output).values()]
    system = (
        None if is_local(spec.path) else bucket_for(spec.path, spec.storage_options).filesystem()
    )
    return ds.dataset(paths, schema=schema, format="parquet", filesystem=system)


def by_part(
    output: Output, ledger: Ledger, columns: list[str]
) -> Iterator[tuple[str, Iterator[pa.Table]]]:
    """Yields each part's name, and its rows in batches."""
    for name, data in _fetched(output, ledger, sorted(ledger.parts)):
        yield name, _current_rows(output, ledger, name, data, columns)


def in_any_order(output: Output, ledger: Ledger, columns: list[str]) -> Iterator[pa.Table]:
    return itertools.chain.from_iterable(rows for _, rows in by_part(output, ledger, columns))


def in_input_order(
    output: Output,
    ledger: Ledger,
    columns: list[str],
    *,
    with_requests: bool = False,
    order_of: Callable[[pa.Table], pa.Array] | None = None,
) -> Iterator[pa.Table]:
    """Yields batches of bounded size. `columns` must include `source` and `row`.

    The order is that of the job's own files, unless `order_of` gives each row another place.
    """
    places = {url: place for place, url in enumerate(sources_in_order(ledger))}
    tasks = {task.name: task for m in ledger.windows() for task in m.tasks} if with_requests else {}

    def file_order(rows: pa.Table) -> pa.Array:
        firsts = by_source(rows, lambda url: places[url] * MAX_ROWS_IN_FILE)
        return pa.array(firsts + rows["row"].to_numpy())

    def numbered(names: list[str]) -> Iterator[pa.Table]:
        for name, data in _fetched(output, ledger, names):
            batches = _current_rows(output, ledger, name, data, columns)
            for rows in _with_requests(output, tasks[name], batches) if tasks else batches:
                yield rows.append_column(_ORDER, (order_of or file_order)(rows))

    stretches = list(_stretches(ledger, places))
    if order_of:
        stretches = [list(itertools.chain.from_iterable(stretches))]
    for names in stretches:
        for rows in sorting.sorted_by(numbered(names), _ORDER):
            yield from sorting.in_slices(rows.drop_columns(_ORDER), BATCH_BYTES)


def sources_in_order(ledger: Ledger) -> list[str]:
    files = sorted((state.file for state in ledger.files()), key=lambda f: (f.rank, f.url))
    return list(dict.fromkeys(file.url for file in files))


def by_source(rows: pa.Table, number_of: Callable[[str], int], column: str = "source") -> Any:
    """Returns a NumPy array with a number for each row, and asks once about each file."""
    sources = rows[column].combine_chunks().dictionary_encode()
    numbers = [number_of(url) for url in sources.dictionary.to_pylist()]
    return pa.array(numbers, pa.int64()).take(sources.indices).to_numpy()


def _current_rows(
    output: Output, ledger: Ledger, name: str, data: bytes, columns: list[str]
) -> Iterator[pa.Table]:
    """Leaves out the rows that an unfinished job has dropped, and not yet removed."""
    part = ledger.parts[name]
    may_have_dropped = name in ledger.stale or name in ledger.pending
    stored = [column for column in columns if column not in (PART, POSITION)]
    if may_have_dropped:
        stored = list(dict.fromkeys([*stored, "source", "row"]))
    start = 0
    for rows in _batches(output, name, data, stored):
        if POSITION in columns:
            positions = bitmaps.positions_beside(part.removed, start + rows.num_rows)[start:]
            rows = rows.append_column(POSITION, pa.array(positions, pa.int64()))
            start += rows.num_rows
        if PART in columns:
            rows = rows.append_column(PART, pa.repeat(output.part_url(name), rows.num_rows))
        if may_have_dropped:
            rows = rows.filter(dropping.kept(rows, ledger.scope, snapshot_of(name)))
        yield rows.select([column for column in rows.column_names if column in columns])


def _with_requests(
    output: Output, task: TaskRef, batches: Iterator[pa.Table]
) -> Iterator[pa.Table]:
    """A request's `body` is null once `clean` has removed it."""
    data = output.storage.read(output.task_url(task))
    records = tables.from_bytes(data) if data else tables.task_table([])
    requests = records.select(["kind", "body"]).to_struct_array()
    places = {key: place for place, key in enumerate(parts.keys_of(records))}
    for rows in batches:
        found = pa.array(map(places.get, parts.keys_of(rows)), pa.int64())
        yield rows.append_column(REQUEST, requests.take(found))


def _stretches(ledger: Ledger, places: dict[str, int]) -> Iterator[list[str]]:
    """Groups the parts so that each group's rows all come before the next one's."""
    tasks_of: dict[tuple[int, ...], list[str]] = defaultdict(list)
    held: dict[tuple[int, ...], list[tuple[int, int, int]]] = defaultdict(list)
    for manifest in ledger.windows():
        snapshot, where = ledger.snapshots[manifest.snapshot - 1], (manifest.group, manifest.window)
        ordered_together = (snapshot.number, *(() if snapshot.order == "job" else where))
        tasks_of[ordered_together] += (task.name for task in manifest.tasks)
        for url in (snapshot.groups[manifest.group][index].url for index in manifest.records):
            if not ledger.scope.drops(url, snapshot.number):
                held[ordered_together].append((places[url], *where))
    spans = [(min(found), max(found), tasks_of[key]) for key, found in held.items()]
    names: list[str] = []
    end = (-1, 0, 0)
    for first, last, tasks in sorted(spans):
        if first > end and names:
            yield names
            names = []
        names += [name for name in tasks if name in ledger.parts]
        end = max(end, last)
    yield names


def _fetched(output: Output, ledger: Ledger, names: list[str]) -> Iterator[tuple[str, bytes]]:
    """Fetches small parts several at a time."""
    step = parts.at_once(ledger.parts[name] for name in names)
    for start in range(0, len(names), step):
        some = names[start : start + step]
        contents = in_parallel(lambda name: output.storage.read(output.part_url(name)), some)
        yield from ((name, contents.pop(0) or b"") for name in some)


def _batches(output: Output, name: str, data: bytes, columns: list[str]) -> Iterator[pa.Table]:
    with parts.explaining_damage(output.part_url(name)):
        part = ParquetBatches(pa.BufferReader(data))
        stored = [name for name in part.names if name in columns]
        for group in range(part.metadata.num_row_groups):
            for batch in part.read(group, stored):
                rows = pa.Table.from_batches([batch]).replace_schema_metadata()
                yield upgrade.result_rows(rows, columns)
