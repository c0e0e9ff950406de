"""Finds the files that `input.path` names."""

import re
from collections.abc import Callable, Mapping, Sequence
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


class Matches(NamedTuple):
    """Holds the files that one entry of `input.path` matches."""

    files: list[Entry]
    skipped: list[Entry]  # those that are hidden, or not data
    views: Mapping[str, TableView] = MappingProxyType({})  # by URL, for the files of tables
    unmatched: Sequence[Entry] = ()  # what a glob passed over, which may be a table's metadata

    def only(self, keeps: Callable[[Entry], bool]) -> "Matches":
        """Filters both `files` and `skipped`."""
        files = list(filter(keeps, self.files))
        skipped = list(filter(keeps, self.skipped))
        return self._replace(files=files, skipped=skipped)


def match(storage: Storage, path: str, not_data: re.Pattern[str] = _NOT_DATA) -> Matches:
    """Lists a file, a folder or a glob. A name that exists is never taken for a glob."""
    if entry := file_at(storage, path):
        return Matches(files=[entry], skipped=[])
    if entries := storage.files(path):
        return _separate_data(entries, path, not_data)
    return _match_glob(storage, path, not_data)


def _match_glob(storage: Storage, path: str, not_data: re.Pattern[str]) -> Matches:
    wildcard = re.search(r"[*?\[]", path)
    if not wildcard:
        return Matches(files=[], skipped=[])
    folder, _, prefix = path[: wildcard.start()].rpartition("/")
    if folder.endswith(":/"):
        raise UsageError(f"{path} has a wildcard in its bucket's name. Name the bucket.")
    glob = path[len(folder) + 1 :]
    try:
        pattern = re.compile(glob_translate(glob))
    except ValueError as error:
        raise UsageError(f"{path} is not a valid glob: {error}.") from None

    def is_matched(entry: Entry) -> bool:
        """A glob that matches a folder takes every file below it."""
        names = entry.url[len(folder) + 1 :].split("/")
        return any(pattern.match("/".join(names[:depth])) for depth in range(1, len(names) + 1))

    candidates = _separate_data(storage.files(folder, prefix), folder, not_data)
    matches = candidates.only(is_matched)
    unmatched = {*candidates.files, *candidates.skipped} - {*matches.files, *matches.skipped}
    return matches._replace(unmatched=list(unmatched))


def _separate_data(entries: list[Entry], folder: str, not_data: re.Pattern[str]) -> Matches:
    """Divides a folder's files into data and the rest. Jobs' outputs below it are in neither."""
    urls = [entry.url for entry in entries]
    outputs = tuple(url.removesuffix(JOB_STATE) for url in urls if url.endswith(f"/{JOB_STATE}"))
    # Another job's output is read only where it is the input itself, and then only its results.
    if f"{folder}/" in outputs:
        results = [entry for entry in entries if entry.url.startswith(f"{folder}/results/")]
        return _separate_data(results, folder, not_data)

    # Hugging Face's `save_to_disk` writes this file too, under a name that data might have.
    dataset_states = {
        url.removesuffix("dataset_info.json") + "state.json"
        for url in urls
        if url.endswith("/dataset_info.json")
    }
    files = []
    skipped = []
    for entry in entries:
        if entry.url.startswith(outputs):
            continue
        inner_path = entry.url[len(folder) + 1 :]
        if has_hidden_name(inner_path) or not_data.search(entry.url) or entry.url in dataset_states:
            skipped.append(entry)
        else:
            files.append(entry)
    return Matches(files, skipped)


def is_side_file(url: str) -> bool:
    """Tells whether a folder's listing may skip this name. A job may still hold such a file."""
    return bool(_NOT_DATA.search(url)) or url.endswith("/state.json")


def has_hidden_name(path: str) -> bool:
    """Tells whether the file, or any folder in the path, is hidden."""
    return any(map(is_hidden, path.split("/")))


def is_hidden(name: str) -> bool:
    """A Hive folder, such as `_day=1`, is never hidden."""
    return name.startswith((".", "_")) and "=" not in name
