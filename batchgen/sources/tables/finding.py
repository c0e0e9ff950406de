"""Finds the tables among a path's files, and keeps only their live files."""

import re
from contextlib import suppress

from batchgen.errors import AccessDeniedError, UsageError, missing_extra
from batchgen.sources.listing import Found
from batchgen.sources.tables import delta
from batchgen.spec.job import InputSpec
from batchgen.spec.paths import is_inside
from batchgen.state.documents import TableView
from batchgen.storage.base import Entry
from batchgen.storage.opening import storage_for

_MARKS = {
    "delta": re.compile(r"(.*)/_delta_log/\d{20}\.[^/]*$"),
    "iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json$"),
}
# A path may lead into a table: to a partition, to Iceberg's data, or to a glob over either.
_INSIDE = re.compile(r"(/data(?=/|$))?(/[^/]*[=*?\[][^/]*)*(/[^/]*\*[^/]*)?$")


def with_live_files(found: Found, path: str, spec: InputSpec) -> Found:
    entries = {entry.url: entry for entry in (*found.files, *found.skipped)}
    tables = _tables_in(list(entries)) or _tables_around(path, spec, list(entries))
    if spec.format in _MARKS and spec.format not in tables.values():
        raise UsageError(f"There is no {spec.format} table at {path}. Check input.path.")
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
    return Found(sorted(files, key=lambda entry: entry.url), skipped, views)


def _tables_in(urls: list[str]) -> dict[str, str]:
    """A Delta table may carry Iceberg metadata too, which lags behind it."""
    marked = [url for url in urls if "/_delta_log/" in url or url.endswith(".metadata.json")]
    return {
        found[1]: kind
        for kind in ("iceberg", "delta")
        for url in marked
        if (found := _MARKS[kind].match(url))
    }


def _tables_around(path: str, spec: InputSpec, urls: list[str]) -> dict[str, str]:
    root = _INSIDE.sub("", path, count=1)
    if root == path or not any(url.endswith(".parquet") for url in urls):
        return {}
    storage = storage_for(path, spec.storage_options)
    with suppress(AccessDeniedError):
        logs = storage.files(f"{root}/_delta_log") or storage.files(f"{root}/metadata")
        return _tables_in([entry.url for entry in logs])
    return {}


def _live_files(root: str, kind: str, path: str, spec: InputSpec) -> dict[str, TableView]:
    options = spec.storage_options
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
