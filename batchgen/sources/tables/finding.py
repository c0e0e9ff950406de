"""Finds the tables among a path's files, and keeps only their live files."""

import re
from collections.abc import Iterator
from contextlib import suppress

from batchgen.errors import AccessDeniedError, UsageError, missing_extra
from batchgen.sources.listing import Found, is_hidden
from batchgen.sources.tables import delta
from batchgen.spec.job import InputSpec
from batchgen.spec.paths import HUB, is_inside
from batchgen.state.documents import TableView
from batchgen.storage.base import Entry
from batchgen.storage.opening import storage_for

_MARKS = {
    "delta": re.compile(r"(.*)/_delta_log/\d{20}\.[^/]*$"),
    "iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json$"),
}
_HUDI_MARK = "/.hoodie/hoodie.properties"
_PARTITION_OR_GLOB = re.compile(r"[=*?\[]")


def with_live_files(found: Found, path: str, spec: InputSpec) -> Found:
    entries = {entry.url: entry for entry in (*found.files, *found.skipped)}
    data = [entry.url for entry in found.files if entry.url.endswith(".parquet")]
    tables = _tables_in(list(entries))
    tables |= _tables_holding(data, [entry.url for entry in found.unmatched])
    if data and not tables:
        tables = _tables_above(path, data, spec)
    _refuse_hudi(tables, found)
    tables = {root: kind for root, kind in tables.items() if kind != "hudi"}
    if spec.format in _MARKS and spec.format not in tables.values():
        raise UsageError(f"There is no {spec.format} table at {path}. Check input.path.")
    if spec.format not in ("auto", *_MARKS):
        _refuse_plain_files(tables, data, spec)
        return found
    if not tables:
        return found
    roots = tuple(f"{root}/" for root in tables)
    files, skipped = (
        [entry for entry in some if not entry.url.startswith(roots)]
        for some in (found.files, found.skipped)
    )
    views: dict[str, TableView] = {}
    for root, kind in tables.items():
        is_whole = is_inside(root, path) or path.endswith(".metadata.json")
        for url, view in _live_files(root, kind, path, spec).items():
            if is_whole or url in entries:
                files.append(entries.get(url) or _elsewhere(url, root, spec))
                views[url] = view
    if data and not (files or spec.allow_removed):
        raise UsageError(
            f"{path} leads to the table {min(tables)}, and to none of its live files.\n"
            "Check input.path. To read a file that the table does not hold, copy it elsewhere."
        )
    return Found(sorted(files, key=lambda entry: entry.url), skipped, views)


def _refuse_hudi(tables: dict[str, str], found: Found) -> None:
    for root in sorted(root for root, kind in tables.items() if kind == "hudi"):
        if any(is_inside(entry.url, root) for entry in found.files):
            raise UsageError(
                f"The Hudi table {root} cannot be read: its files also hold deleted rows and old "
                "versions.\nNothing was changed. Export the table to Parquet, and set input.path "
                "to that."
            )


def _refuse_plain_files(tables: dict[str, str], data: list[str], spec: InputSpec) -> None:
    """Any format would read them, since Parquet is known by its content."""
    for root, kind in tables.items():
        if any(is_inside(url, root) for url in data):
            raise UsageError(
                f"input.format: {spec.format} would also run the deleted rows and old versions in "
                f"the {kind.title()} table {root}.\nNothing was changed. Remove input.format. "
                "If the job has begun, also pass --sync-input, which drops the results of rows "
                "that the table no longer holds."
            )


def _tables_in(urls: list[str]) -> dict[str, str]:
    """A table may carry another format's metadata too, which lags behind it."""
    marked = [url for url in urls if "/_delta_log/" in url or url.endswith(".metadata.json")]
    tables = {
        found[1]: kind
        for kind in ("iceberg", "delta")
        for url in marked
        if (found := _MARKS[kind].match(url))
    }
    return tables | {
        url.removesuffix(_HUDI_MARK): "hudi" for url in urls if url.endswith(_HUDI_MARK)
    }


def _tables_holding(data: list[str], others: list[str]) -> dict[str, str]:
    """Other tools write `.metadata.json` files too, so Iceberg's manifests must be there."""
    manifests = {url.rpartition("/metadata/")[0] for url in others if url.endswith(".avro")}
    return {
        root: kind
        for root, kind in _tables_in(others).items()
        if (kind != "iceberg" or root in manifests) and any(is_inside(url, root) for url in data)
    }


def _tables_above(path: str, data: list[str], spec: InputSpec) -> dict[str, str]:
    """A path may lead into a table: to a partition, to one file, or to a glob over either."""
    storage = storage_for(path, spec.storage_options)
    with suppress(AccessDeniedError):
        for root in _folders_above(path):
            logs = storage.files(f"{root}/.hoodie", "hoodie.properties")
            logs = logs or storage.files(f"{root}/_delta_log")
            # Iceberg's lists of manifests come first, as another `metadata/` may be very large.
            if not logs and storage.files(f"{root}/metadata", "snap-"):
                logs = storage.files(f"{root}/metadata")
            if tables := _tables_holding(data, [entry.url for entry in logs]):
                return tables
    return {}


def _folders_above(path: str) -> Iterator[str]:
    """Yields those that may be a table's, nearest first. A table keeps nothing in a hidden one."""
    names = path.split("/")
    least = 5 if path.startswith(HUB) else 3 if "://" in path else 2  # the parts of a top folder
    for count in range(len(names) - 1, least - 1, -1):
        if is_hidden(names[count]):
            return
        if not _PARTITION_OR_GLOB.search(names[count - 1]):
            yield "/".join(names[:count])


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
    is_named = path.endswith(".metadata.json")
    return iceberg.live_files(
        root, path if is_named else iceberg.latest_metadata(root, options), options
    )


def _elsewhere(url: str, root: str, spec: InputSpec) -> Entry:
    """A table may hold a file from outside its folder, or one that came after the listing."""
    if entry := storage_for(url, spec.storage_options).stat(url):
        return entry
    raise UsageError(f"The table {root} holds {url}, which is missing. Restore or repair it.")
