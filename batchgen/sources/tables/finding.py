"""Finds the tables among a path's files, and keeps only their live files."""

import re
from collections.abc import Iterator
from contextlib import suppress

from batchgen.errors import AccessDeniedError, UsageError, missing_extra
from batchgen.sources.listing import Matches, is_hidden
from batchgen.sources.tables import delta
from batchgen.spec.job import InputSpec
from batchgen.spec.paths import HUB, is_inside
from batchgen.state.documents import TableView
from batchgen.storage.base import Entry, Storage
from batchgen.storage.opening import storage_for

# A table is known by such a file.
_METADATA_FILES = {
    "delta": re.compile(r"(?P<root>.*)/_delta_log/\d{20}\.[^/]*$"),
    "iceberg": re.compile(r"(?P<root>.*)/metadata/[^/]*\.metadata\.json$"),
}
_HUDI_FILE = "/.hoodie/hoodie.properties"
_PARTITION_OR_GLOB = re.compile(r"[=*?\[]")

Tables = dict[str, str]  # from each table's root folder to its kind: delta, iceberg or hudi


def with_live_files(matches: Matches, path: str, spec: InputSpec) -> Matches:
    """Replaces the files in each table's folder by that table's live files, with their views."""
    entries = {entry.url: entry for entry in (*matches.files, *matches.skipped)}
    parquet_urls = [entry.url for entry in matches.files if entry.url.endswith(".parquet")]
    tables = _tables_in(list(entries))
    tables |= _tables_holding(parquet_urls, [entry.url for entry in matches.unmatched])
    if parquet_urls and not tables:
        tables = _tables_above(path, parquet_urls, spec)

    _refuse_hudi(tables, matches)
    tables = {root: kind for root, kind in tables.items() if kind != "hudi"}
    names_table_format = spec.format in _METADATA_FILES
    if names_table_format and spec.format not in tables.values():
        raise UsageError(f"There is no {spec.format} table at {path}. Check input.path.")
    if not names_table_format and spec.format != "auto":
        _refuse_plain_files(tables, parquet_urls, spec)
        return matches
    if not tables:
        return matches

    roots = tuple(f"{root}/" for root in tables)
    outside_tables = matches.only(lambda entry: not entry.url.startswith(roots))
    files = list(outside_tables.files)
    views: dict[str, TableView] = {}
    for root, kind in tables.items():
        reads_whole_table = is_inside(root, path) or path.endswith(".metadata.json")
        for url, view in _live_files(root, kind, path, spec).items():
            if reads_whole_table or url in entries:
                files.append(entries.get(url) or _unlisted_entry(url, root, spec))
                views[url] = view
    if parquet_urls and not (files or spec.allow_removed):
        raise UsageError(
            f"{path} leads to the table {min(tables)}, and to none of its live files.\n"
            "Check input.path. To read a file that the table does not hold, copy it elsewhere."
        )
    files.sort(key=lambda entry: entry.url)
    return Matches(files, outside_tables.skipped, views)


def _refuse_hudi(tables: Tables, matches: Matches) -> None:
    for root, kind in sorted(tables.items()):
        if kind == "hudi" and any(is_inside(entry.url, root) for entry in matches.files):
            raise UsageError(
                f"The Hudi table {root} cannot be read: its files also hold deleted rows and old "
                "versions.\nNothing was changed. Export the table to Parquet, and set input.path "
                "to that."
            )


def _refuse_plain_files(tables: Tables, parquet_urls: list[str], spec: InputSpec) -> None:
    """Even a text format would read a table's files, since Parquet is known by its content."""
    for root, kind in tables.items():
        if any(is_inside(url, root) for url in parquet_urls):
            raise UsageError(
                f"input.format: {spec.format} would also run the deleted rows and old versions in "
                f"the {kind.title()} table {root}.\nNothing was changed. Remove input.format. "
                "If the job has begun, also pass --sync-input, which drops the results of rows "
                "that the table no longer holds."
            )


def _tables_in(urls: list[str]) -> Tables:
    """Returns the tables whose metadata is among these files."""
    candidates = [url for url in urls if "/_delta_log/" in url or url.endswith(".metadata.json")]
    tables = {}
    # A table may carry another format's metadata too, which lags behind it. So Delta wins over
    # Iceberg, and Hudi over both.
    for kind in ("iceberg", "delta"):
        for url in candidates:
            if match := _METADATA_FILES[kind].match(url):
                tables[match["root"]] = kind
    for url in urls:
        if url.endswith(_HUDI_FILE):
            tables[url.removesuffix(_HUDI_FILE)] = "hudi"
    return tables


def _tables_holding(parquet_urls: list[str], other_urls: list[str]) -> Tables:
    """Returns the tables that have metadata in `other_urls`, and hold any of the Parquet files."""
    manifests = [url for url in other_urls if url.endswith(".avro")]
    roots_with_manifests = {url.rpartition("/metadata/")[0] for url in manifests}
    tables = {}
    for root, kind in _tables_in(other_urls).items():
        if kind == "iceberg" and root not in roots_with_manifests:
            continue  # other tools write `.metadata.json` files too
        if any(is_inside(url, root) for url in parquet_urls):
            tables[root] = kind
    return tables


def _tables_above(path: str, parquet_urls: list[str], spec: InputSpec) -> Tables:
    """A path may lead into a table: to a partition, to one file, or to a glob over either."""
    storage = storage_for(path, spec.storage_options)
    with suppress(AccessDeniedError):
        for root in _possible_roots(path):
            metadata_urls = [entry.url for entry in _metadata_in(storage, root)]
            if tables := _tables_holding(parquet_urls, metadata_urls):
                return tables
    return {}


def _metadata_in(storage: Storage, root: str) -> list[Entry]:
    if hudi_files := storage.files(f"{root}/.hoodie", "hoodie.properties"):
        return hudi_files
    if delta_log := storage.files(f"{root}/_delta_log"):
        return delta_log
    # A `metadata/` that is not Iceberg's may be very large, so look for a list of manifests first.
    if storage.files(f"{root}/metadata", "snap-"):
        return storage.files(f"{root}/metadata")
    return []


def _possible_roots(path: str) -> Iterator[str]:
    """Yields the folders above a path that could be a table's root, nearest first."""
    if path.startswith(HUB):
        top_folder = "hf://datasets/OWNER/NAME"
    elif "://" in path:
        top_folder = "s3://BUCKET"
    else:
        top_folder = "/FOLDER"
    min_depth = len(top_folder.split("/"))
    names = path.split("/")
    for depth in reversed(range(min_depth, len(names))):
        if is_hidden(names[depth]):  # a table keeps no data under a hidden name
            return
        if not _PARTITION_OR_GLOB.search(names[depth - 1]):
            yield "/".join(names[:depth])


def _live_files(root: str, kind: str, path: str, spec: InputSpec) -> dict[str, TableView]:
    options = spec.storage_options
    if kind == "delta" and root.startswith(HUB):
        raise UsageError(f"The Delta table {root} cannot be read on the hub. Download it first.")
    if kind == "delta":
        return delta.live_files(root, options)
    try:
        from batchgen.sources.tables import iceberg
    except ImportError:
        raise missing_extra(f"The Iceberg table {root}", "iceberg") from None
    names_metadata = path.endswith(".metadata.json")
    metadata_url = path if names_metadata else iceberg.latest_metadata(root, options)
    return iceberg.live_files(root, metadata_url, options)


def _unlisted_entry(url: str, root: str, spec: InputSpec) -> Entry:
    """A table may hold a file from outside its folder, or one that came after the listing."""
    if entry := storage_for(url, spec.storage_options).stat(url):
        return entry
    raise UsageError(f"The table {root} holds {url}, which is missing. Restore or repair it.")
