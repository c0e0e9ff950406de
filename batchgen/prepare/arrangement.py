"""Decides how a snapshot's files are shared among readers, and how their records are ordered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from batchgen.order.estimate import estimate_saving
from batchgen.order.sampling import draw_sample, estimate_records
from batchgen.prepare import snapshots
from batchgen.prepare.pieces import split_groups
from batchgen.sources.files import weight
from batchgen.state.documents import InputFile, Order, Piece, Snapshot
from batchgen.survey.aliases import first_alias
from batchgen.survey.sampling import fraction_for_count
from batchgen.survey.survey import Survey

# Ordering the whole job delays its start, so it must save at least this share of the work.
MIN_SAVING = 0.1
# The most records in a group. A reader takes about 40 s over them, however short they are.
GROUP_RECORDS = 2_000_000


class Layout(NamedTuple):
    groups: list[list[InputFile]]
    pieces: dict[int, Piece]  # by the number of their group
    order: Order
    estimated_saving: float | None


def arranged(survey: Survey, snapshot: Snapshot, earlier: Sequence[Snapshot]) -> Snapshot:
    """Returns the snapshot with its layout, sample fraction and alias. `survey` is of its files."""
    fraction = _sample_fraction(survey, earlier)
    alias = _alias(survey, earlier)
    layout = lay_out(survey)
    return replace(
        snapshot,
        sample_fraction=fraction,
        alias=alias,
        groups=layout.groups,
        pieces=layout.pieces,
        order=layout.order,
        estimated_saving=layout.estimated_saving,
    )


def _sample_fraction(survey: Survey, earlier: Sequence[Snapshot]) -> float | None:
    """Files that are added later are sampled at the same rate as the first ones."""
    for snapshot in earlier:
        if snapshot.sample_fraction:
            return snapshot.sample_fraction
    return fraction_for_count(survey)


def _alias(survey: Survey, earlier: Sequence[Snapshot]) -> str | None:
    """A job keeps the first alias that it met."""
    for snapshot in earlier:
        if snapshot.alias:
            return snapshot.alias
    return first_alias(survey)


def lay_out(survey: Survey) -> Layout:
    max_bytes = _bytes_per_group(survey)
    whole_files = snapshots.group_files(survey.files, max_bytes)
    order, saving = choose_order(survey, whole_files)
    groups, pieces = split_groups(survey, whole_files, max_bytes)
    return Layout(groups, pieces, order, saving)


def choose_order(survey: Survey, groups: list[list[InputFile]]) -> tuple[Order, float | None]:
    """Returns the order, and the share of the work that `job` would save if a sample was drawn.

    The same input always gives the same answer.
    """
    setting = survey.job.optimize.order
    if not setting:
        return "none", None
    if setting == "window":
        return "window", None
    sample = draw_sample(survey, groups)
    saving = estimate_saving(sample) if sample else None
    is_worth_it = saving is not None and saving >= MIN_SAVING
    if setting == "job" or is_worth_it:
        return "job", saving
    return "window", saving


def _bytes_per_group(survey: Survey) -> float:
    """Short records make smaller groups, so that more readers can share them."""
    size = sum(map(weight, survey.files))
    if size <= GROUP_RECORDS:  # a record takes at least a byte, so no estimate is needed
        return snapshots.GROUP_BYTES
    records = estimate_records(survey)
    if records <= GROUP_RECORDS:
        return snapshots.GROUP_BYTES
    return min(snapshots.GROUP_BYTES, size * GROUP_RECORDS / records)
