"""Finds the files that `input.path` names."""

import re

from fsspec.utils import glob_translate

from batchgen.errors import UsageError
from batchgen.state.output import JOB_STATE
from batchgen.storage.base import Entry, Storage, file_at

# What sits beside data in a folder. A path that names such a file itself is still read.
_NOT_DATA = re.compile(
    r"\.(crc|md5|sha\d*|md|rst|ya?ml|toml|py|sh|log|lock|tmp|part|partial|bak|html?|pdf"
    r"|png|jpe?g|gif|webp|bmp|tiff?|schema\.json)$|_\$folder\$$|~$"
    r"|(^|/)(readme(\.txt)?|licen[cs]e(\.txt)?|thumbs\.db|desktop\.ini|~\$.*)$",
    re.I,
)


def match(storage: Storage, path: str, *, with_others: bool = False) -> list[Entry]:
    """A name that exists is never taken for a glob. `with_others` adds what is not data."""
    if entry := file_at(storage, path):
        return [entry]
    if entries := storage.files(path):
        return entries if with_others else _data_files(entries, path)
    if not (wildcard := re.search(r"[*?\[]", path)):
        return []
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

    entries = storage.files(folder, prefix)
    return list(filter(is_wanted, entries if with_others else _data_files(entries, folder)))


def _data_files(entries: list[Entry], folder: str) -> list[Entry]:
    outputs = [e.url.removesuffix(JOB_STATE) for e in entries if e.url.endswith(f"/{JOB_STATE}")]
    # Another job's output is read only where it is the input itself, and then only its results.
    others = tuple(url for url in outputs if url != f"{folder}/")
    summary = f"{folder}/summary.json" if len(others) < len(outputs) else None
    return [
        entry
        for entry in entries
        if not entry.url.startswith(others)
        and entry.url != summary
        and not _NOT_DATA.search(entry.url)
        and not any(map(_is_hidden, entry.url[len(folder) + 1 :].split("/")))
    ]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name
