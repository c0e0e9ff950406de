"""Reads a job's rows as a data set, part by part, or in input order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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

# These columns are not stored in a part.
REQUEST = "the request"  # its `kind` and `body`, which `with_requests` joins on from the task
# These two may be asked for like any other. Together they are how a later step knows a row.
PART = "the part"  # its URL
POSITION = "the position"  # in that part, as it was first written

MAX_ROWS_IN_FILE = 1 << 38  # which leaves room for 33 million files in a 64-bit sort key
_SORT_KEY = "order"


class _Location(NamedTuple):
    """Says roughly where some records are in the input. Locations sort in input order."""

    file_number: int
    group: int
    window: int


class _Span(NamedTuple):
    """Names some tasks whose records were ordered together, and says where those records are."""

    first: _Location
    last: _Location
    task_names: list[str]


def dataset(spec: OutputSpec) -> ds.Dataset:
    output = Output.open(spec)
    schema = parts.stored_schema(output)
    # Arrow takes a bucket's paths without their scheme.
    paths = [entry.url.rpartition("://")[2] for entry in parts.list_parts(output).values()]
    filesystem = None
    if not is_local(spec.path):
        filesystem = bucket_for(spec.path, spec.storage_options).filesystem()
    return ds.dataset(paths, schema=schema, format="parquet", filesystem=filesystem)


def by_part(
    output: Output, ledger: Ledger, columns: list[str]
) -> Iterator[tuple[str, Iterator[pa.Table]]]:
    """Yields each part's name, and its rows in batches."""
    for name, data in _fetch_parts(output, ledger, sorted(ledger.parts)):
        yield name, _current_rows(output, ledger, name, data, columns)


def in_any_order(output: Output, ledger: Ledger, columns: list[str]) -> Iterator[pa.Table]:
    for _, batches in by_part(output, ledger, columns):
        yield from batches


def in_input_order(
    output: Output,
    ledger: Ledger,
    columns: list[str],
    *,
    with_requests: bool = False,
    sort_keys_of: Callable[[pa.Table], pa.Array] | None = None,
) -> Iterator[pa.Table]:
    """Yields batches of bounded size. `columns` must include `source` and `row`.

    The order is that of the job's own files, unless `sort_keys_of` gives the rows another.
    """
    file_numbers = {url: number for number, url in enumerate(sources_in_order(ledger))}
    tasks = {task.name: task for task in ledger.tasks()} if with_requests else {}

    def keys_in_file_order(rows: pa.Table) -> pa.Array:
        file_starts = map_urls(rows["source"], lambda url: file_numbers[url] * MAX_ROWS_IN_FILE)
        return pa.array(file_starts + rows["row"].to_numpy())

    keys_of = sort_keys_of or keys_in_file_order

    def with_sort_keys(part_names: list[str]) -> Iterator[pa.Table]:
        for name, data in _fetch_parts(output, ledger, part_names):
            batches = _current_rows(output, ledger, name, data, columns)
            if with_requests:
                batches = _with_requests(output, tasks[name], batches)
            for rows in batches:
                yield rows.append_column(_SORT_KEY, keys_of(rows))

    part_groups = list(_parts_to_sort_together(ledger, file_numbers))
    if sort_keys_of:  # in another order, any two parts may overlap
        part_groups = [list(itertools.chain.from_iterable(part_groups))]
    for part_names in part_groups:
        for rows in sorting.sorted_by(with_sort_keys(part_names), _SORT_KEY):
            yield from sorting.in_slices(rows.drop_columns(_SORT_KEY), BATCH_BYTES)


def sources_in_order(ledger: Ledger) -> list[str]:
    """Returns the URLs of the input files, by their entry in `input.path` and then by name."""
    files = [state.file for state in ledger.files()]
    files.sort(key=lambda file: (file.rank, file.url))
    return list(dict.fromkeys(file.url for file in files))


def map_urls(urls: pa.ChunkedArray, number_of: Callable[[str], int]) -> Any:
    """Returns a NumPy array with a number for each URL. It asks once about each distinct one."""
    encoded = urls.combine_chunks().dictionary_encode()
    numbers = [number_of(url) for url in encoded.dictionary.to_pylist()]
    return pa.array(numbers, pa.int64()).take(encoded.indices).to_numpy()


def _current_rows(
    output: Output, ledger: Ledger, name: str, data: bytes, columns: list[str]
) -> Iterator[pa.Table]:
    """Yields a part's rows, less those that an unfinished job has dropped and not yet removed."""
    part = ledger.parts[name]
    may_have_dropped = name in ledger.stale or name in ledger.pending
    to_read = [column for column in columns if column not in (PART, POSITION)]
    if may_have_dropped:
        to_read = list(dict.fromkeys([*to_read, "source", "row"]))
    start = 0
    for rows in _read_batches(output, name, data, to_read):
        if POSITION in columns:
            end = start + rows.num_rows
            positions = bitmaps.positions_not_in(part.removed, end)[start:]
            rows = rows.append_column(POSITION, pa.array(positions, pa.int64()))
            start = end
        if PART in columns:
            rows = rows.append_column(PART, pa.repeat(output.part_url(name), rows.num_rows))
        if may_have_dropped:
            rows = rows.filter(dropping.kept(rows, ledger.scope, snapshot_of(name)))
        yield rows.select([column for column in rows.column_names if column in columns])


def _with_requests(
    output: Output, task: TaskRef, batches: Iterator[pa.Table]
) -> Iterator[pa.Table]:
    """Adds the column REQUEST. It has no `body` once `clean` has removed the task."""
    data = output.storage.read(output.task_url(task))
    records = tables.from_bytes(data) if data else tables.task_table([])
    requests = records.select(["kind", "body"]).to_struct_array()
    index_of = {key: index for index, key in enumerate(parts.keys_of(records))}
    for rows in batches:
        indices = pa.array(map(index_of.get, parts.keys_of(rows)), pa.int64())
        yield rows.append_column(REQUEST, requests.take(indices))


def _parts_to_sort_together(ledger: Ledger, file_numbers: dict[str, int]) -> Iterator[list[str]]:
    """Groups the parts so that each group's rows all come before the next one's."""
    part_names: list[str] = []
    end = _Location(file_number=-1, group=0, window=0)  # before any record
    for span in sorted(_spans(ledger, file_numbers)):
        if span.first > end and part_names:
            yield part_names
            part_names = []
        part_names += [name for name in span.task_names if name in ledger.parts]
        end = max(end, span.last)
    yield part_names


def _spans(ledger: Ledger, file_numbers: dict[str, int]) -> list[_Span]:
    """Returns a span for each window, or for each snapshot that was ordered as a whole."""
    task_names: dict[tuple[int, ...], list[str]] = defaultdict(list)
    locations: dict[tuple[int, ...], list[_Location]] = defaultdict(list)
    for manifest in ledger.windows():
        snapshot = ledger.snapshots[manifest.snapshot - 1]
        key: tuple[int, ...] = (snapshot.number,)
        if snapshot.order != "job":
            key += (manifest.group, manifest.window)
        task_names[key] += [task.name for task in manifest.tasks]
        for index in manifest.records:
            url = snapshot.groups[manifest.group][index].url
            if not ledger.scope.drops(url, snapshot.number):
                locations[key].append(_Location(file_numbers[url], manifest.group, manifest.window))
    return [_Span(min(locations[key]), max(locations[key]), task_names[key]) for key in locations]


def _fetch_parts(output: Output, ledger: Ledger, names: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each part's name and bytes. It fetches small parts several at a time."""
    at_once = parts.at_once(ledger.parts[name] for name in names)
    for start in range(0, len(names), at_once):
        batch = names[start : start + at_once]
        contents = in_parallel(lambda name: output.storage.read(output.part_url(name)), batch)
        for name in batch:
            yield name, contents.pop(0) or b""  # popped, so that it is freed once it has been read


def _read_batches(output: Output, name: str, data: bytes, columns: list[str]) -> Iterator[pa.Table]:
    with parts.explaining_damage(output.part_url(name)):
        part = ParquetBatches(pa.BufferReader(data))
        stored = [column for column in part.names if column in columns]
        for group in range(part.metadata.num_row_groups):
            for batch in part.read(group, stored):
                rows = pa.Table.from_batches([batch]).replace_schema_metadata()
                yield upgrade.result_rows(rows, columns)
