"""Refuses the places where no export may go: any job's output, and this job's input."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from batchgen.errors import AccessDeniedError, UsageError
from batchgen.sources import listing
from batchgen.spec.job import NO_INPUT, InputSpec
from batchgen.spec.paths import is_inside, is_local
from batchgen.state.documents import InputFile
from batchgen.state.input_paths import InputPaths, stored_input
from batchgen.state.output import JOB_STATE, Output
from batchgen.storage.base import Entry, Storage
from batchgen.storage.disk import Disk

_CHOOSE_ANOTHER = "Nothing was written. Choose another place."


def refuse_outputs(output: Output, storage: Storage, url: str) -> None:
    """Refuses a URL in the output folder of any job.

    In a bucket, an export may go beside this job's own files, because the bucket's policy may allow
    writing nowhere else.
    """
    reserved: set[str] = set()
    for path in (output.results, f"{output.url}/_state", output.summary, output.success):
        reserved |= _spellings(path)
    for spelling in _spellings(url):
        if spelling == output.url or any(is_inside(spelling, path) for path in reserved):
            raise UsageError(f"{url} belongs to the job's output.\n{_CHOOSE_ANOTHER}")
        for folder in _path_and_parents(spelling):
            is_own_folder_in_bucket = folder == output.url and not is_local(url)
            if not is_own_folder_in_bucket and _holds_a_job(storage, folder):
                raise UsageError(
                    f"{url} is in the output of the job in {folder}.\n{_CHOOSE_ANOTHER}"
                )


def refuse_input(
    output: Output,
    storage: Storage,
    urls: Collection[str],
    files: list[InputFile],
    spec: InputSpec | None,
) -> None:
    """Refuses any of the `urls` that the job has read, or that its next submit would read.

    `files` are those that it has read. `spec` is the job file's input, if that is known.
    """
    targets: set[str] = set()
    for url in urls:
        if not is_inside(url, output.url):
            targets |= _spellings(url)
    input_folders = {os.path.dirname(file.url) for file in files}
    targets |= _spellings_through_links(targets, input_folders)

    _refuse_files_read(targets, files)
    inputs = _known_inputs(output, spec)
    for input_paths in inputs:
        _refuse_matches(targets, input_paths)
    if not inputs:
        _refuse_likely_matches(targets, storage, files)


def _holds_a_job(storage: Storage, folder: str) -> bool:
    try:
        return storage.stat(f"{folder}/{JOB_STATE}") is not None
    except AccessDeniedError:
        return False


def _refuse_files_read(targets: set[str], files: list[InputFile]) -> None:
    for file in files:
        links_to_target = os.path.islink(file.url) and targets & _spellings(file.url)
        if file.url in targets or links_to_target:
            raise UsageError(f"{file.url} belongs to the job's input.\n{_CHOOSE_ANOTHER}")


def _known_inputs(output: Output, spec: InputSpec | None) -> list[InputPaths]:
    """Returns where the job file looks for input, and where the latest submit did."""
    inputs = []
    if spec and spec.path != [NO_INPUT]:
        inputs.append(InputPaths(list(spec.path), spec.format))
    if stored := stored_input(output):
        inputs.append(stored)
    return inputs


def _refuse_matches(targets: set[str], input_paths: InputPaths) -> None:
    for input_path in input_paths.paths:
        for path in _spellings(input_path):
            if url := _first_match(targets, path, input_paths.format):
                raise UsageError(
                    f"{url} belongs to the job's input, {path}: the next submit would read it.\n"
                    f"{_CHOOSE_ANOTHER}"
                )


def _refuse_likely_matches(targets: set[str], storage: Storage, files: list[InputFile]) -> None:
    for folder in _likely_input_folders(storage, files, targets):
        if url := _first_match(targets, folder, "auto"):
            raise UsageError(
                f"{url} is among the job's input files, where the next submit may read it.\n"
                f"{_CHOOSE_ANOTHER} Or name the job file, which says what is read."
            )


class _PlannedFiles(Disk):
    """Lists files that are yet to be written, as if they were there."""

    def __init__(self, urls: Collection[str]) -> None:
        self._urls = sorted(urls)

    def stat(self, url: str) -> Entry | None:
        return self._entry(url) if url in self._urls else None

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        return [self._entry(url) for url in self._urls if url.startswith(f"{folder}/{prefix}")]

    @staticmethod
    def _entry(url: str) -> Entry:
        return Entry(url, 1, "", "")  # only its URL matters


def _first_match(urls: Collection[str], input_path: str, format_: str) -> str | None:
    """Returns the first of the URLs that a job with this `input.path` would read, if any."""
    matches = listing.match(_PlannedFiles(urls), input_path)
    if matches.files:
        return matches.files[0].url
    # Documents are of the kinds that other formats skip.
    if format_ == "document" and matches.skipped:
        return matches.skipped[0].url
    return None


def _likely_input_folders(
    storage: Storage, files: list[InputFile], targets: set[str]
) -> Iterator[str]:
    """Guesses which folders `input.path` names, and yields those that a target is in.

    An entry of `input.path` is taken to name a folder if it found several files, or if it found
    one that is alone in its folder.
    """
    urls_by_entry = defaultdict(set)
    for file in files:
        urls_by_entry[file.rank].add(file.url)
    for urls in urls_by_entry.values():
        folder = _common_folder(urls)
        if folder and any(is_inside(target, folder) for target in targets):
            names = storage.children(folder)
            contents = {f"{folder}/{name}" for name in names if not name.startswith(".")}
            if len(urls) > 1 or contents <= urls | targets:
                yield folder


def _common_folder(urls: Collection[str]) -> str | None:
    """A folder that holds the first and the last URL holds all those between them too."""
    for folder in _path_and_parents(os.path.dirname(min(urls))):
        if is_inside(max(urls), folder):
            return folder
    return None


def _spellings_through_links(targets: Collection[str], folders: Iterable[str]) -> set[str]:
    """Spells the targets as a listing would, if it comes to them through a link to a folder."""
    spellings = set()
    for folder in filter(is_local, folders):
        real_folder = os.path.realpath(folder)
        if real_folder == folder:
            continue
        for url in targets:
            if is_inside(url, real_folder):
                spellings.add(folder + url[len(real_folder) :])
    return spellings


def _spellings(url: str) -> set[str]:
    """Returns a path as it was written, with its folder's links resolved, and with all resolved."""
    if not is_local(url):
        return {url}
    folder, name = os.path.split(url)
    return {url, os.path.join(os.path.realpath(folder), name), os.path.realpath(url)}


def _path_and_parents(url: str) -> Iterator[str]:
    while url and not url.endswith("/"):
        yield url
        url = url.rpartition("/")[0]
