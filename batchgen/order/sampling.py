"""Draws records from all over the input, and notes the window that each would fall in."""

import bisect
import itertools
import math
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from batchgen.errors import UnreadableFileError
from batchgen.order import keys
from batchgen.order.duplicates import expected_answer
from batchgen.render import windows
from batchgen.render.renderer import Renderer
from batchgen.sources.base import Quota
from batchgen.sources.files import weight
from batchgen.sources.reading import explaining_damage, source_for
from batchgen.state.documents import InputFile
from batchgen.storage.base import in_parallel
from batchgen.survey.survey import Survey

# A sample of N records takes this many times the root of N. If every record has one duplicate,
# such a sample holds about 50 pairs.
_TIMES_ROOT = 10
# These keep the sample to a second or two, whatever the job's size.
_MAX_BYTES = 128 << 20
_MAX_SCANNED_RECORDS = 100_000
_PLACES = 1024  # at which files are read, in all
# Files are picked this many times the root of their number, within these bounds.
_PICKS_TIMES_ROOT = 6
_MIN_PICKS = 64
_MAX_PICKS = 1024
# The pilot reads the beginnings of a few files, to learn the mean sizes.
_PILOT_FILES = 8
_PILOT_RECORDS = 64
_PILOT_BYTES = 1 << 20
# Files are sampled on several threads, each of which holds a few copies of a record.
_MAX_THREADS = 16
_MAX_BYTES_AT_ONCE = 64 << 20
_COPIES_PER_THREAD = 4


class Drawn(NamedTuple):
    """Describes a sampled record."""

    key: bytes
    length: int  # of its request
    is_mergeable: bool  # its duplicates, if it has any, would be sent once
    window: tuple[int, int]  # its group, and the window's number in that group


@dataclass(frozen=True)
class Sample:
    drawn: list[Drawn]
    records: float  # in all the input, roughly
    windows: int  # in all the input, roughly


@dataclass(frozen=True)
class _MeanSizes:
    """Holds the mean sizes of a record, from the first records of a few files."""

    raw_bytes: float
    rendered_bytes: float
    weight: float  # how much of its file's weight it takes up


class _FileStart(NamedTuple):
    group: int
    offset: int  # the weight of the files before it in the group


def draw_sample(survey: Survey, groups: list[list[InputFile]]) -> Sample | None:
    """Returns None if the input is one window, or has no record to go by."""
    files = list(itertools.chain.from_iterable(groups))
    means = _mean_sizes(survey.only(files))
    if means is None:
        return None
    window_weight = _records_per_window(means) * means.weight
    window_count = sum(math.ceil(_total_weight(group) / window_weight) for group in groups)
    if window_count == 1:
        return None
    total_records = _total_weight(files) / means.weight
    record_bytes = max(means.raw_bytes, means.rendered_bytes)
    sample_size = min(_TIMES_ROOT * math.sqrt(total_records), _MAX_BYTES / record_bytes)
    starts = _file_starts(groups)
    shares = _shares_of_files(files)

    def draw(index: int) -> list[Drawn]:
        quota = _quota(files[index], shares[index], sample_size, means, seed=index)
        return _draw_from_file(survey, files[index], quota, starts[index], window_weight)

    threads = int(_MAX_BYTES_AT_ONCE / record_bytes / _COPIES_PER_THREAD)
    threads = max(1, min(_MAX_THREADS, threads))
    drawn = list(itertools.chain.from_iterable(in_parallel(draw, shares, threads)))
    if not drawn:
        return None
    return Sample(drawn, max(total_records, len(drawn)), window_count)


def estimate_records(survey: Survey) -> float:
    means = _mean_sizes(survey)
    return _total_weight(survey.files) / means.weight if means else 0


def _total_weight(files: list[InputFile]) -> int:
    return sum(map(weight, files))


def _records_per_window(means: _MeanSizes) -> int:
    return min(windows.WINDOW_RECORDS, math.ceil(windows.WINDOW_BYTES / means.rendered_bytes))


def _file_starts(groups: list[list[InputFile]]) -> list[_FileStart]:
    starts = []
    for number, group in enumerate(groups):
        offset = 0
        for file in group:
            starts.append(_FileStart(number, offset))
            offset += weight(file)
    return starts


def _quota(
    file: InputFile, share: float, sample_size: float, means: _MeanSizes, seed: int
) -> Quota:
    """Gives the file its `share` of the sample, and of the bounds on reading."""
    records = math.ceil(sample_size * share)
    records_in_file = weight(file) / means.weight
    places = math.ceil(_PLACES * share)
    scan_bytes = min(_MAX_BYTES, _MAX_SCANNED_RECORDS * means.raw_bytes) * share
    return Quota(records, records_in_file, means.raw_bytes, places, scan_bytes, random.Random(seed))


def _draw_from_file(
    survey: Survey, stored: InputFile, quota: Quota, start: _FileStart, window_weight: float
) -> list[Drawn]:
    job = survey.job
    renderer = Renderer(job)  # the survey's renderer may not be shared between threads
    file = survey.open(stored)
    drawn = []
    with suppress(UnreadableFileError), explaining_damage():  # the file's reader will report it
        for share_before, raw in source_for(file).sample(file, quota):
            if not renderer.keeps(raw, stored.url):
                continue
            record = renderer.render(raw, stored.url, 0)
            if not record.body:
                continue
            is_mergeable = job.optimize.deduplicate and expected_answer(record).is_deterministic
            offset = start.offset + share_before * weight(stored)
            window = start.group, int(offset // window_weight)
            drawn.append(Drawn(keys.sort_key(record.body), len(record.body), is_mergeable, window))
    return drawn


def _shares_of_files(files: list[InputFile]) -> dict[int, float]:
    """Picks files by their size, and returns each one's share of the sample by its index.

    The files are laid end to end and divided into equal stretches. A random point in each stretch
    picks the file that it falls in.
    """
    picks = int(_PICKS_TIMES_ROOT * math.sqrt(len(files)))
    picks = min(_MAX_PICKS, max(_MIN_PICKS, picks))
    file_ends = list(itertools.accumulate(map(weight, files)))
    generator = random.Random(0)
    points = ((n + generator.random()) * file_ends[-1] / picks for n in range(picks))
    hits = Counter(bisect.bisect_left(file_ends, point) for point in points)
    return {index: times / picks for index, times in hits.items()}


def _mean_sizes(survey: Survey) -> _MeanSizes | None:
    """Returns None if the pilot finds no record."""
    # These are of the records that the pilot reads.
    head_records = 0
    raw_bytes = 0
    rendered_bytes = 0.0
    # These are of the whole files that they come from.
    file_records = 0.0
    file_weight = 0.0

    picked = list(_shares_of_files(survey.files))
    stride = math.ceil(len(picked) / _PILOT_FILES)
    for index in picked[::stride]:
        file = survey.files[index]
        head = survey.head(file, _PILOT_RECORDS, _PILOT_BYTES)
        if not head:
            continue
        head_bytes = sum(max(1, record.raw.size) for record in head)
        head_records += len(head)
        raw_bytes += head_bytes
        rendered_bytes += sum(record.rendered.size for record in head)
        with suppress(UnreadableFileError), explaining_damage():
            opened = survey.open(file)
            file_records += source_for(opened).estimate_records(opened, head_bytes / len(head))
            file_weight += weight(file)
    if not file_records:
        return None
    return _MeanSizes(
        raw_bytes=raw_bytes / head_records,
        rendered_bytes=rendered_bytes / head_records,
        weight=file_weight / file_records,
    )
