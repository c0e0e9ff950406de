"""Refuses the places where no export may go: any job's output, and this job's input."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from batchgen.errors import AccessDeniedError, UsageError
from batchgen.sources import listing
from batchgen.spec.job import NO_INPUT, InputSpec
from batchgen.spec.paths import is_inside, is_local
from batchgen.state.documents import InputFile
from batchgen.state.input_paths import InputPaths, stored_input
from batchgen.state.output import JOB_STATE, Output
from batchgen.storage.base import Entry, Storage
from batchgen.storage.disk import Disk

_ELSEWHERE = "Nothing was written. Choose another place."


def refuse_outputs(output: Output, storage: Storage, url: str) -> None:
    """A bucket's policy may allow writing only in the job's own folder, so exports may go there."""
    reserved = (output.results, f"{output.url}/_state", output.summary, output.success)
    own = {spelling for place in reserved for spelling in _spellings(place)}
    for spelling in _spellings(url):
        if spelling == output.url or any(is_inside(spelling, place) for place in own):
            raise UsageError(f"{url} belongs to the job's output.\n{_ELSEWHERE}")
        for folder in _folders_up_from(spelling):
            with suppress(AccessDeniedError):
                if (is_local(url) or folder != output.url) and storage.stat(
                    f"{folder}/{JOB_STATE}"
                ):
                    raise UsageError(
                        f"{url} is in the output of the job in {folder}.\n{_ELSEWHERE}"
                    )


def refuse_input(
    output: Output,
    storage: Storage,
    urls: Collection[str],
    files: list[InputFile],
    spec: InputSpec | None,
) -> None:
    """Refuses a file that the job has read, or would read next. `spec` is the job file's."""
    targets = {s for url in urls if not is_inside(url, output.url) for s in _spellings(url)}
    targets |= set(_through_links(targets, {os.path.dirname(file.url) for file in files}))
    for file in files:
        if file.url in targets or (os.path.islink(file.url) and targets & _spellings(file.url)):
            raise UsageError(f"{file.url} belongs to the job's input.\n{_ELSEWHERE}")
    named = spec and spec.path != [NO_INPUT] and InputPaths(list(spec.path), spec.format)
    known = [one for one in (named, stored_input(output)) if one]
    for one in known:
        for path in (spelling for given in one.paths for spelling in _spellings(given)):
            if url := _first_read(targets, path, one.format):
                raise UsageError(
                    f"{url} belongs to the job's input, {path}: the next submit would read it.\n"
                    f"{_ELSEWHERE}"
                )
    for folder in () if known else _likely_folders(storage, files, targets):
        if url := _first_read(targets, folder, "auto"):
            raise UsageError(
                f"{url} is among the job's input files, where the next submit may read it.\n"
                f"{_ELSEWHERE} Or name the job file, which says what is read."
            )


class _Imagined(Disk):
    """Lists files that are yet to be written."""

    def __init__(self, urls: Collection[str]) -> None:
        self._urls = sorted(urls)

    def stat(self, url: str) -> Entry | None:
        return Entry(url, 1, "", "") if url in self._urls else None

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        return [Entry(url, 1, "", "") for url in self._urls if url.startswith(f"{folder}/{prefix}")]


def _first_read(urls: Collection[str], path: str, format_: str) -> str | None:
    found = listing.match(_Imagined(urls), path)
    # Documents are of the kinds that other formats skip.
    entries = found.files + found.skipped * (format_ == "document")
    return entries[0].url if entries else None


def _likely_folders(storage: Storage, files: list[InputFile], targets: set[str]) -> Iterator[str]:
    """Goes by the files alone. Several of one path, or one alone, suggest their folder."""
    by_path = defaultdict(set)
    for file in files:
        by_path[file.rank].add(file.url)
    for urls in by_path.values():
        above = _folders_up_from(os.path.dirname(min(urls)))
        folder = next((one for one in above if is_inside(max(urls), one)), None)
        if folder and any(is_inside(target, folder) for target in targets):
            others = {f"{folder}/{name}" for name in storage.children(folder) if name[0] != "."}
            if len(urls) > 1 or others <= urls | targets:
                yield folder


def _through_links(targets: Collection[str], folders: Iterable[str]) -> Iterator[str]:
    """Spells the targets as a listing would, if it comes to them by a link to a folder."""
    for folder in filter(is_local, folders):
        if (real := os.path.realpath(folder)) != folder:
            yield from (folder + url[len(real) :] for url in targets if is_inside(url, real))


def _spellings(url: str) -> set[str]:
    """Returns the path as it was written, where its last name is, and where that leads."""
    if not is_local(url):
        return {url}
    folder, name = os.path.split(url)
    return {url, os.path.join(os.path.realpath(folder), name), os.path.realpath(url)}


def _folders_up_from(url: str) -> Iterator[str]:
    while url and not url.endswith("/"):
        yield url
        url = url.rpartition("/")[0]
