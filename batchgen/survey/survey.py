"""Gives every check before a run the same first records, with their requests."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, partial

from batchgen.errors import UnreadableFileError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.files import find_input
from batchgen.sources.streams import HEAD_BYTES
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile
from batchgen.survey import file_cache
from batchgen.survey.file_cache import Budget, FileCache
from batchgen.survey.record import SurveyedRecord


def survey_input(job: Job, *, sync: bool = False, chains: bool = True) -> "Survey":
    """Lists the input as `find_input` does. Records are read when a check first asks for them."""
    listing = find_input(job.input, job.output, sync=sync, chains=chains)
    return Survey(job, listing.files, listing.notes, listing.skipped)


class Survey:
    """Holds a job's input files and their first records. The job's readers never use these.

    A check that goes past what is cached, as for a rare field, reads the rest by itself.
    Different files may be read on several threads, but only one may select or render.
    """

    def __init__(
        self, job: Job, files: Iterable[InputFile], notes: Sequence[str] = (), skipped: int = 0
    ) -> None:
        self.job = job
        self.files = list(files)
        self.listing_notes = list(notes)
        self.skipped = skipped  # files that are hidden or not data
        # These four are shared with the surveys that `only` makes.
        self._make_renderer = cache(partial(Renderer, job))
        self._caches: dict[str, FileCache] = {}
        self._fetched = Budget(file_cache.MAX_FETCHED_BYTES)
        self._parsed = Budget(file_cache.MAX_PARSED_BYTES)

    @property
    def renderer(self) -> Renderer:
        """Raises UsageError if a template, the condition or the schema is wrong."""
        return self._make_renderer()

    def only(self, files: Iterable[InputFile]) -> "Survey":
        """Returns a survey of these files, which shares this one's caches."""
        other = copy(self)
        other.files = list(files)
        return other

    def spread(self, max_files: int) -> list[InputFile]:
        """Returns at most `max_files` of the files, at even intervals."""
        stride = max(1, math.ceil(len(self.files) / max_files))
        return self.files[::stride]

    def records(self, file: InputFile) -> Iterator[SurveyedRecord]:
        """Yields the records before selection. Damage ends them; the file's reader reports it."""
        with suppress(UnreadableFileError):
            yield from self._cache_of(file).records()

    def head(self, file: InputFile, max_records: int, max_bytes: int) -> list[SurveyedRecord]:
        """Returns a file's first records, through the one that passes `max_bytes`."""
        records = []
        size = 0
        with suppress(UnreadableFileError):
            for record in itertools.islice(self._cache_of(file).records(HEAD_BYTES), max_records):
                records.append(record)
                size += record.raw.size
                if size > max_bytes:
                    break
        return records

    def selected(self, file: InputFile) -> Iterator[SurveyedRecord]:
        """Yields the records that the job would run with no sample. Raises UnreadableFileError."""
        return self._cache_of(file).selected()

    def source_notes(self, file: InputFile) -> dict[str, str]:
        """Returns what the file's source has skipped or assumed so far, by kind."""
        return self._cache_of(file).notes

    def open(self, file: InputFile) -> OpenFile:
        """Opens a file for a read that does not go from the start, such as a random sample."""
        return self._cache_of(file).open(HEAD_BYTES)

    def release(self) -> None:
        """Frees the caches, which a run has no use for."""
        self._caches.clear()

    def _cache_of(self, file: InputFile) -> FileCache:
        cached = self._caches.get(file.url)
        # An earlier job's part may be listed again, with other rows to read.
        if cached is None or cached.file != file:
            cached = FileCache(self.job, self.renderer, file, self._fetched, self._parsed)
            self._caches[file.url] = cached
        return cached
