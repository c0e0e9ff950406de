"""Lists a job's input files."""

import posixpath
import re
from typing import NamedTuple
from urllib.parse import unquote

from batchgen.errors import NoInputError, UsageError, listed
from batchgen.jsontext import JsonObject
from batchgen.sources import job_results
from batchgen.sources.documents import is_document
from batchgen.sources.listing import Matches, has_hidden_name
from batchgen.sources.registry import source_named
from batchgen.sources.tables.finding import with_live_files
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import HUB, is_inside
from batchgen.state.documents import InputFile, Snapshot
from batchgen.state.output import GIVEN_TABLE, Output

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|parquet|pq)$", re.I)
_USUAL_COMPRESSION_RATIO = 4
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# One process reads this much, by `weight`, in about the time that Ray takes to start.
SMALL_INPUT_BYTES = 16 << 20


class Listing(NamedTuple):
    files: list[InputFile]  # in input order: by entry of `input.path`, then by name
    notes: list[str]  # on what was skipped
    skipped: int  # files that are hidden or not data


def list_input(spec: InputSpec, output: OutputSpec) -> list[InputFile]:
    return find_input(spec, output).files


def find_input(
    spec: InputSpec,
    output: OutputSpec,
    *,
    sync: bool = False,
    chains: bool = True,
) -> Listing:
    """Lists the files that `input.path` holds now, and notes those that are skipped.

    A data set on the hub stays at the commit that the job in `output` has, unless `sync`.
    Without `chains`, another job's parts are Parquet files like any others.
    """
    earlier_files: list[InputFile] = []
    if not sync and any(path.startswith(HUB) for path in spec.path):
        earlier_files = _newest_files_first(Output.open(output))
    lists_empty_files = source_named(spec.format).lists_empty_files

    files_by_url: dict[str, InputFile] = {}
    skipped_urls: list[str] = []
    for rank, path in enumerate(spec.path):
        if path.startswith(HUB):
            earlier_urls = [file.url for file in earlier_files if file.rank == rank]
            path = _pinned(path, spec, earlier_urls)
        matches = _list_path(path, spec, output.path)
        skipped_urls += [entry.url for entry in matches.skipped if entry.size]
        for entry in matches.files:
            if (entry.size or lists_empty_files) and entry.url not in files_by_url:
                view = matches.views.get(entry.url)
                file = InputFile(entry.url, entry.size, entry.content_tag, rank, view)
                files_by_url[entry.url] = file

    files = list(files_by_url.values())
    if chains:
        files = job_results.with_origins(files, spec)
    # One entry of `input.path` may name a file that another skips.
    skipped = [url for url in dict.fromkeys(skipped_urls) if url not in files_by_url]
    notes = []
    if skipped:
        notes.append(f"Files skipped as hidden or not data: {len(skipped):,}\n{listed(skipped, 3)}")
    return Listing(files, notes, len(skipped))


def _list_path(path: str, spec: InputSpec, output_url: str) -> Matches:
    """Lists one entry of `input.path`, and leaves out the job's own output."""
    is_given_table = path == f"{output_url}/{GIVEN_TABLE}"  # of `submit(data=...)`
    if is_inside(path, output_url) and not is_given_table:
        raise UsageError(f"The input {path} is inside the output folder. Move one of them.")
    matches = source_named(spec.format).list_files(path, spec)
    matches = with_live_files(matches, path, spec)
    if not is_given_table:
        matches = matches.only(lambda entry: not is_inside(entry.url, output_url))
    if not (matches.files or spec.allow_removed or job_results.is_empty_job(path, spec)):
        raise _no_input_error(path, [entry.url for entry in matches.skipped], spec)
    return matches


def _newest_files_first(output: Output) -> list[InputFile]:
    files: list[InputFile] = []
    for snapshot in reversed(output.read_all(output.snapshots, Snapshot)):
        for group in snapshot.groups:
            files += group
    return files


def _pinned(url: str, spec: InputSpec, earlier_urls: list[str]) -> str:
    """Returns a hub URL at a commit: that of the job's earlier files, or else the current one."""
    from batchgen.storage.hub import Hub, HubPath

    path = HubPath.parse(url)
    if not path.is_pinned:
        for earlier_url in earlier_urls:
            if earlier_url.startswith(f"{HUB}datasets/{path.repo}@"):
                commit = HubPath.parse(earlier_url).revision
                return path._replace(revision=commit).url
    return Hub(spec.storage_options).pinned(url)


def _no_input_error(path: str, skipped: list[str], spec: InputSpec) -> NoInputError:
    if not skipped:
        return NoInputError(f"No input files at {path}. Check input.path.")
    folder = posixpath.commonprefix([f"{path}/", *skipped]).rpartition("/")[0]
    visible = [url for url in skipped if not has_hidden_name(url.removeprefix(folder))]
    if not visible:
        cause = "those that are there are hidden"
        fix = "To read such a file, name it in input.path."
    elif spec.format != "document" and any(map(is_document, visible)):
        cause = "those that are there hold no records"
        fix = "To make a record of each text, HTML, PDF or Word file, set input.format: document."
    else:
        kinds = sorted({posixpath.splitext(url)[1] or posixpath.basename(url) for url in visible})
        quoted_kinds = ", ".join(f"`{kind}`" for kind in kinds[:5])
        cause = f"{quoted_kinds} files are not read"
        fix = "Convert them to text first, or check input.path."
    examples = listed(visible or skipped, 3)
    return NoInputError(f"No input files at {path}: {cause}.\n{examples}\n{fix}")


def weight(file: InputFile) -> int:
    """Guesses the file's size once it is inflated."""
    if _COMPRESSED.search(file.url):
        return file.size * _USUAL_COMPRESSION_RATIO
    return file.size


def partition_fields(url: str) -> JsonObject:
    """Returns the values in a path's Hive folders, such as `day=2026-01-01/`."""
    fields: JsonObject = {}
    for folder in url.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if key and equals:
            fields[unquote(key)] = None if value == _HIVE_NULL else unquote(value)
    return fields
