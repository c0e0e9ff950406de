"""Finds the files that `input.path` names."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from fsspec.utils import glob_translate

from batchgen.errors import UsageError
from batchgen.state.documents import TableView
from batchgen.state.output import JOB_STATE
from batchgen.storage.base import Entry, Storage, file_at

# What sits beside data in a folder. A path that names such a file itself is still read.
_NOT_DATA = re.compile(
    r"\.(crc|md5|sha\d*|md|rst|ya?ml|toml|py|sh|log|lock|tmp|part|partial|bak|html?|pdf"
    r"|png|jpe?g|gif|webp|bmp|tiff?|schema\.json|(csv|txt)\.metadata)$|_\$folder\$$|~$"
    r"|(^|/)(readme(\.txt)?|licen[cs]e(\.txt)?|thumbs\.db|desktop\.ini|~\$.*"
    r"|dataset_(infos?|dict)\.json|[\da-f-]{36}-manifest\.csv)$",
    re.I,
)


class Found(NamedTuple):
    files: list[Entry]
    skipped: list[Entry]  # what the path matches too, and is not data
    views: Mapping[str, TableView] = MappingProxyType({})  # for the files of tables
    unmatched: Sequence[Entry] = ()  # what a glob passed over, which may show a table


def match(storage: Storage, path: str, not_data: re.Pattern[str] = _NOT_DATA) -> Found:
    """A name that exists is never taken for a glob."""
    if entry := file_at(storage, path):
        return Found([entry], [])
    if entries := storage.files(path):
        return _sorted_out(entries, path, not_data)
    if not (wildcard := re.search(r"[*?\[]", path)):
        return Found([], [])
    folder, _, prefix = path[: wildcard.start()].rpartition("/")
    if folder.endswith(":/"):
        raise UsageError(f"{path} has a wildcard in its bucket's name. Name the bucket.")
    glob = path[len(folder) + 1 :]
    try:
        matches = re.compile(glob_translate(glob)).match
    except ValueError as error:
        raise UsageError(f"{path} is not a valid glob: {error}.") from None

    def is_wanted(entry: Entry) -> bool:
        names = entry.url[len(folder) + 1 :].split("/")
        return any(matches("/".join(names[: n + 1])) for n in range(len(names)))

    found = _sorted_out(storage.files(folder, prefix), folder, not_data)
    files, skipped = list(filter(is_wanted, found.files)), list(filter(is_wanted, found.skipped))
    unmatched = {*found.files, *found.skipped} - {*files, *skipped}
    return Found(files, skipped, unmatched=list(unmatched))


def is_side_file(url: str) -> bool:
    """Tells a name that a folder's listing skips. A job may hold such a file all the same."""
    return bool(_NOT_DATA.search(url)) or url.endswith("/state.json")


def _sorted_out(entries: list[Entry], folder: str, not_data: re.Pattern[str]) -> Found:
    outputs = [e.url.removesuffix(JOB_STATE) for e in entries if e.url.endswith(f"/{JOB_STATE}")]
    # Another job's output is read only where it is the input itself, and then only its results.
    if f"{folder}/" in outputs:
        return _sorted_out(
            [e for e in entries if e.url.startswith(f"{folder}/results/")], folder, not_data
        )
    own = tuple(outputs)
    infos = (e.url for e in entries if e.url.endswith("/dataset_info.json"))
    states = {url.removesuffix("dataset_info.json") + "state.json" for url in infos}
    found = Found([], [])
    for entry in entries:
        if not entry.url.startswith(own):
            hides = any(map(is_hidden, entry.url[len(folder) + 1 :].split("/")))
            is_data = not (hides or not_data.search(entry.url) or entry.url in states)
            (found.files if is_data else found.skipped).append(entry)
    return found


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name
