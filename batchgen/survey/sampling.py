"""Applies `input.sample` to a survey's records."""

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from batchgen.errors import UnreadableFileError
from batchgen.records import Record
from batchgen.render.selection import Selector
from batchgen.survey.held import SurveyedRecord
from batchgen.survey.survey import Survey


def first_records(survey: Survey, count: int, fraction: float | None = None) -> list[Record]:
    """Returns the first that the job runs. A sample by count is drawn only with its `fraction`."""
    sample = survey.job.input.sample
    fraction = fraction or (sample.fraction if sample else None)
    drawn = (record for lot, record in _lots(survey) if fraction is None or lot < fraction)
    return [record.rendered for record in itertools.islice(drawn, count)]


def fraction_for_count(survey: Survey) -> float | None:
    """Reads all the input, if the sample is by count, to find the lot that lets so many in."""
    sample = survey.job.input.sample
    if not (sample and sample.count):
        return None
    lowest = heapq.nsmallest(sample.count, (lot for lot, _ in _lots(survey)))
    return math.nextafter(lowest[-1], 1) if len(lowest) == sample.count else 1.0


def _lots(survey: Survey) -> Iterator[tuple[float, SurveyedRecord]]:
    """Yields the selected records in input order, each with its lot. With no sample, that is 0."""
    job = survey.job
    for file in survey.files:
        selector = Selector(job, survey.renderer, file)
        with suppress(UnreadableFileError):  # its reader reports that
            for record in survey.selected(file):
                lot = selector.draw(record.row) if job.input.sample else 0
                yield lot, record
