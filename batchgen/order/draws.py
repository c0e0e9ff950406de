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

# Of N records, this many times the root of N hold about 50 pairs if every record has a duplicate.
_TIMES_ROOT = 10
# These keep the sample to a second or two, whatever the job's size.
_MAX_BYTES = 128 << 20
_MAX_SCANNED_RECORDS = 100_000
_MAX_FILES = 1024
_PLACES = 1024
_PILOT_FILES, _PILOT_RECORDS, _PILOT_BYTES = 8, 64, 1 << 20
_MAX_BYTES_AT_ONCE = 64 << 20


class Drawn(NamedTuple):
    key: bytes
    length: int  # of its request
    is_merged: bool  # with identical requests
    window: tuple[int, int]


@dataclass(frozen=True)
class Sample:
    drawn: list[Drawn]
    records: float  # in all the input, roughly
    windows: int


@dataclass(frozen=True)
class _Sizes:
    """Holds means over the first records of a few files."""

    raw_bytes: float
    rendered_bytes: float
    weight: float  # of the file that each record takes up


def draw_sample(survey: Survey, groups: list[list[InputFile]]) -> Sample | None:
    """Returns None if the input is one window, or has no record to go by."""
    job = survey.job
    files = [file for group in groups for file in group]
    if (means := _sizes_of(survey.only(files))) is None:
        return None
    in_window = min(windows.WINDOW_RECORDS, math.ceil(windows.WINDOW_BYTES / means.rendered_bytes))
    span = in_window * means.weight
    window_count = sum(math.ceil(sum(map(weight, group)) / span) for group in groups)
    if window_count == 1:
        return None
    records = sum(map(weight, files)) / means.weight
    largest = max(means.raw_bytes, means.rendered_bytes)
    wanted = min(_TIMES_ROOT * math.sqrt(records), _MAX_BYTES / largest)
    starts = [
        (number, before)
        for number, group in enumerate(groups)
        for before in itertools.accumulate(map(weight, group[:-1]), initial=0)
    ]
    shares = _shares_of_files(files)

    def draw(index: int) -> list[Drawn]:
        stored, share, (group, before) = files[index], shares[index], starts[index]
        quota = Quota(
            math.ceil(wanted * share),
            weight(stored) / means.weight,
            means.raw_bytes,
            math.ceil(_PLACES * share),
            min(_MAX_BYTES, _MAX_SCANNED_RECORDS * means.raw_bytes) * share,
            random.Random(index),
        )
        renderer = Renderer(job)  # the survey's own may not be shared between threads
        file = survey.open(stored)
        drawn = []
        with suppress(UnreadableFileError), explaining_damage():  # its reader reports that
            for position, raw in source_for(file).sample(file, quota):
                if (
                    renderer.keeps(raw, stored.url)
                    and (record := renderer.render(raw, stored.url, 0)).body
                ):
                    is_merged = (
                        job.optimize.deduplicate and expected_answer(record).is_deterministic
                    )
                    window = group, int((before + position * weight(stored)) // span)
                    drawn.append(
                        Drawn(keys.sort_key(record.body), len(record.body), is_merged, window)
                    )
        return drawn

    at_once = max(1, min(16, int(_MAX_BYTES_AT_ONCE / largest / 4)))
    drawn = list(itertools.chain.from_iterable(in_parallel(draw, shares, at_once)))
    return Sample(drawn, max(records, len(drawn)), window_count) if drawn else None


def estimate_records(survey: Survey) -> float:
    means = _sizes_of(survey)
    return sum(map(weight, survey.files)) / means.weight if means else 0


def _shares_of_files(files: list[InputFile]) -> dict[int, float]:
    """Picks files by their size, and returns each one's share of the sample by its index."""
    count = min(_MAX_FILES, max(64, int(6 * math.sqrt(len(files)))))
    ends, dice = list(itertools.accumulate(map(weight, files))), random.Random(0)
    points = ((n + dice.random()) * ends[-1] / count for n in range(count))
    hits = Counter(bisect.bisect_left(ends, point) for point in points)
    return {index: times / count for index, times in hits.items()}


def _sizes_of(survey: Survey) -> _Sizes | None:
    raw_sizes: list[int] = []
    rendered = records = weights = 0.0
    shares = _shares_of_files(survey.files)
    for index in list(shares)[:: math.ceil(len(shares) / _PILOT_FILES)]:
        file = survey.files[index]
        head = survey.head(file, _PILOT_RECORDS, _PILOT_BYTES)
        if not head:
            continue
        sizes = [max(1, record.raw.size) for record in head]
        raw_sizes += sizes
        rendered += sum(record.rendered.size for record in head)
        with suppress(UnreadableFileError), explaining_damage():
            opened = survey.open(file)
            records += source_for(opened).estimate_records(opened, sum(sizes) / len(sizes))
            weights += weight(file)
    count = len(raw_sizes)
    return _Sizes(sum(raw_sizes) / count, rendered / count, weights / records) if records else None
