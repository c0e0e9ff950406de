"""Decides how a snapshot's files are shared among readers, and how their records are ordered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from batchgen.order.draws import draw_sample, estimate_records
from batchgen.order.estimate import estimate_saving
from batchgen.prepare import snapshots
from batchgen.prepare.pieces import split_groups
from batchgen.sources.files import weight
from batchgen.state.documents import InputFile, Order, Piece, Snapshot
from batchgen.survey.aliases import first_alias
from batchgen.survey.sampling import fraction_for_count
from batchgen.survey.survey import Survey

# For less than this, ordering the whole job is not worth the later start.
MIN_SAVING = 0.1
# A reader takes about 40 s over this many, however short they are.
GROUP_RECORDS = 2_000_000


class Layout(NamedTuple):
    groups: list[list[InputFile]]
    pieces: dict[int, Piece]  # by the number of their group
    order: Order
    estimated_saving: float | None


def arranged(survey: Survey, snapshot: Snapshot, earlier: Sequence[Snapshot]) -> Snapshot:
    """The survey is of its files. Those added later are sampled at the rate of the first."""
    fraction = next((one.sample_fraction for one in earlier if one.sample_fraction), None)
    snapshot = replace(snapshot, sample_fraction=fraction or fraction_for_count(survey))
    alias = next((one.alias for one in earlier if one.alias), None) or first_alias(survey)
    snapshot = replace(snapshot, alias=alias)
    return replace(snapshot, **lay_out(survey)._asdict())


def lay_out(survey: Survey) -> Layout:
    max_bytes = _bytes_per_group(survey)
    whole_files = snapshots.group_files(survey.files, max_bytes)
    order, saving = choose_order(survey, whole_files)
    groups, pieces = split_groups(survey, whole_files, max_bytes)
    return Layout(groups, pieces, order, saving)


def choose_order(survey: Survey, groups: list[list[InputFile]]) -> tuple[Order, float | None]:
    """Also returns what `job` would save, if a sample was drawn. The same input gives the same."""
    setting = survey.job.optimize.order
    if setting in (False, "window"):
        return "window" if setting else "none", None
    sample = draw_sample(survey, groups)
    saving = estimate_saving(sample) if sample else None
    return "job" if setting == "job" or (saving or 0) >= MIN_SAVING else "window", saving


def _bytes_per_group(survey: Survey) -> float:
    """Short records make smaller groups, so that more readers can share them."""
    size = sum(map(weight, survey.files))
    records = estimate_records(survey) if size > GROUP_RECORDS else 0
    if records <= GROUP_RECORDS:
        return snapshots.GROUP_BYTES
    return min(snapshots.GROUP_BYTES, size * GROUP_RECORDS / records)
