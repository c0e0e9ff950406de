"""Lists a job's input files."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from batchgen.errors import NoInputError, UsageError, listed
from batchgen.jsontext import JsonObject
from batchgen.sources import job_results
from batchgen.sources.documents import is_document
from batchgen.sources.listing import is_hidden
from batchgen.sources.registry import source_named
from batchgen.sources.tables.finding import with_live_files
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import HUB, is_inside
from batchgen.state.documents import InputFile, Snapshot
from batchgen.state.output import GIVEN_TABLE, Output

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|parquet|pq)$", re.I)
_USUAL_COMPRESSION = 4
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
    """A data set on the hub stays at the commit that the job in `output` has, unless `sync`.

    Without `chains`, another job's parts are Parquet files like any others.
    """
    output_url = output.path
    stays = not sync and any(path.startswith(HUB) for path in spec.path)
    earlier = _newest_files_first(Output.open(output)) if stays else []
    source = source_named(spec.format)
    found: dict[str, InputFile] = {}
    skipped: dict[str, None] = {}
    for rank, path in enumerate(spec.path):
        if path.startswith(HUB):
            path = _pinned(path, spec, (file.url for file in earlier if file.rank == rank))
        is_given = path == f"{output_url}/{GIVEN_TABLE}"
        if is_inside(path, output_url) and not is_given:
            raise UsageError(f"The input {path} is inside the output folder. Move one of them.")
        listed_now = with_live_files(source.list_files(path, spec), path, spec)
        entries, others = (
            [entry for entry in some if is_given or not is_inside(entry.url, output_url)]
            for some in (listed_now.files, listed_now.skipped)
        )
        if not (entries or spec.allow_removed or job_results.is_empty_job(path, spec)):
            raise _nothing_at(path, [entry.url for entry in others], spec)
        skipped |= dict.fromkeys(entry.url for entry in others if entry.size)
        for entry in entries:
            if entry.size or source.lists_empty_files:
                found.setdefault(
                    entry.url,
                    InputFile(
                        entry.url,
                        entry.size,
                        entry.content_tag,
                        rank,
                        listed_now.views.get(entry.url),
                    ),
                )
    left = [url for url in skipped if url not in found]
    note = f"Files skipped as hidden or not data: {len(left):,}\n{listed(left, 3)}"
    files = list(found.values())
    files = job_results.with_origins(files, spec) if chains else files
    return Listing(files, [note] * bool(left), len(left))


def _newest_files_first(output: Output) -> list[InputFile]:
    snapshots = output.read_all(output.snapshots, Snapshot)
    return [file for one in reversed(snapshots) for group in one.groups for file in group]


def _pinned(path: str, spec: InputSpec, earlier: Iterable[str]) -> str:
    from batchgen.storage.hub import Hub, Place

    place = Place.of(path)
    known = (Place.of(url) for url in earlier if url.startswith(f"{HUB}datasets/{place.repo}@"))
    if not place.is_pinned and (then := next(known, None)):
        return place._replace(revision=then.revision).url
    return Hub(spec.storage_options).pinned(path)


def _nothing_at(path: str, skipped: list[str], spec: InputSpec) -> NoInputError:
    if not skipped:
        return NoInputError(f"No input files at {path}. Check input.path.")
    start = len(posixpath.commonprefix([f"{path}/", *skipped]).rpartition("/")[0])
    shown = [url for url in skipped if not any(map(is_hidden, url[start:].split("/")))]
    if not shown:
        cause = "those that are there are hidden"
        fix = "To read such a file, name it in input.path."
    elif spec.format != "document" and any(map(is_document, shown)):
        cause = "those that are there hold no records"
        fix = "To make a record of each text, HTML, PDF or Word file, set input.format: document."
    else:
        kinds = sorted({posixpath.splitext(url)[1] or posixpath.basename(url) for url in shown})
        cause = f"`{'`, `'.join(kinds[:5])}` files are not read"
        fix = "Convert them to text first, or check input.path."
    return NoInputError(f"No input files at {path}: {cause}.\n{listed(shown or skipped, 3)}\n{fix}")


def weight(file: InputFile) -> int:
    """Guesses the file's size once it is inflated."""
    return file.size * (_USUAL_COMPRESSION if _COMPRESSED.search(file.url) else 1)


def partition_fields(url: str) -> JsonObject:
    """Returns the values in a path's Hive folders, such as `day=2026-01-01/`."""
    folders = (name.partition("=") for name in url.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if key and equals
    }
