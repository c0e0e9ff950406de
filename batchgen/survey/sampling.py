"""Applies `input.sample` to a survey's records."""

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from batchgen.errors import UnreadableFileError
from batchgen.records import Record
from batchgen.render.selection import Selector
from batchgen.survey.record import SurveyedRecord
from batchgen.survey.survey import Survey


def first_records(survey: Survey, count: int, fraction: float | None = None) -> list[Record]:
    """Returns the first records that the job runs.

    For a sample by count, pass what `fraction_for_count` returns, or no sample is drawn.
    """
    sample = survey.job.input.sample
    if not fraction:
        fraction = sample.fraction if sample else None
    drawn = (record for key, record in _keyed(survey) if fraction is None or key < fraction)
    return [record.rendered for record in itertools.islice(drawn, count)]


def fraction_for_count(survey: Survey) -> float | None:
    """For a sample by count, reads all the input to find the fraction that draws that many."""
    sample = survey.job.input.sample
    if not (sample and sample.count):
        return None
    lowest = heapq.nsmallest(sample.count, (key for key, _ in _keyed(survey)))
    if len(lowest) < sample.count:
        return 1.0
    return math.nextafter(lowest[-1], 1)


def _keyed(survey: Survey) -> Iterator[tuple[float, SurveyedRecord]]:
    """Yields the selected records in input order, each with its sample key, or else 0."""
    job = survey.job
    for file in survey.files:
        selector = Selector(job, survey.renderer, file)
        with suppress(UnreadableFileError):  # its reader reports that
            for record in survey.selected(file):
                key = selector.sample_key(record.row) if job.input.sample else 0
                yield key, record
