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
from batchgen.survey import held
from batchgen.survey.held import Budget, HeldFile, SurveyedRecord


def survey_input(job: Job, *, sync: bool = False, chains: bool = True) -> "Survey":
    """Lists the input as `find_input` does. Records are read when a check first asks for them."""
    listing = find_input(job.input, job.output, sync=sync, chains=chains)
    return Survey(job, listing.files, listing.notes, listing.skipped)


class Survey:
    """Holds a job's input files and their first records. The job's readers never use these.

    A check that goes past what is held, as for a rare field, reads the rest by itself.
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
        self._held: dict[str, HeldFile] = {}
        self._fetched = Budget(held.MAX_FETCHED_BYTES)
        self._parsed = Budget(held.MAX_PARSED_BYTES)

    @property
    def renderer(self) -> Renderer:
        """Raises UsageError if a template, the condition or the schema is wrong."""
        return self._make_renderer()

    def only(self, files: Iterable[InputFile]) -> "Survey":
        """Returns a survey of these files, which shares all that is held."""
        other = copy(self)
        other.files = list(files)
        return other

    def spread(self, max_files: int) -> list[InputFile]:
        """Returns files at even intervals."""
        return self.files[:: math.ceil(len(self.files) / max_files) or 1]

    def records(self, file: InputFile) -> Iterator[SurveyedRecord]:
        """Yields the records before selection. Damage ends them; the file's reader reports it."""
        with suppress(UnreadableFileError):
            yield from self._held_file(file).records()

    def head(self, file: InputFile, max_records: int, max_bytes: int) -> list[SurveyedRecord]:
        """Returns the first of `records`, up to one that passes `max_bytes`. It fetches little."""
        found = []
        size = 0
        with suppress(UnreadableFileError):
            for record in itertools.islice(self._held_file(file).records(HEAD_BYTES), max_records):
                found.append(record)
                size += record.raw.size
                if size > max_bytes:
                    break
        return found

    def selected(self, file: InputFile) -> Iterator[SurveyedRecord]:
        """Yields the records that the job would run with no sample. Raises UnreadableFileError."""
        return self._held_file(file).selected()

    def source_notes(self, file: InputFile) -> dict[str, str]:
        """Returns what the file's source has skipped or assumed so far, by kind."""
        return self._held_file(file).notes

    def open(self, file: InputFile) -> OpenFile:
        """Serves what is not a read from the start, such as a random sample."""
        return self._held_file(file).open(HEAD_BYTES)

    def release(self) -> None:
        """Frees what is held, which a run has no use for."""
        self._held.clear()

    def _held_file(self, file: InputFile) -> HeldFile:
        found = self._held.get(file.url)
        # An earlier job's part may be listed again, with other rows to read.
        if found is None or found.file != file:
            found = HeldFile(self.job, self.renderer, file, self._fetched, self._parsed)
            self._held[file.url] = found
        return found
