"""Decides how a snapshot's files are ordered, and which of them are split."""

from collections.abc import Sequence
from dataclasses import replace

from batchgen.order.draws import draw_sample
from batchgen.order.estimate import estimate_saving
from batchgen.prepare.pieces import split_groups
from batchgen.state.documents import InputFile, Order, Snapshot
from batchgen.survey.aliases import first_alias
from batchgen.survey.sampling import fraction_for_count
from batchgen.survey.survey import Survey

# For less than this, ordering the whole job is not worth the later start.
LEAST_SAVING = 0.1


def arranged(survey: Survey, snapshot: Snapshot, earlier: Sequence[Snapshot]) -> Snapshot:
    """The survey is of its files. Those added later are sampled at the rate of the first."""
    fraction = next((one.sample_fraction for one in earlier if one.sample_fraction), None)
    snapshot = replace(snapshot, sample_fraction=fraction or fraction_for_count(survey))
    alias = next((one.alias for one in earlier if one.alias), None) or first_alias(survey)
    snapshot = replace(snapshot, alias=alias)
    order, saving = choose_order(survey, snapshot.groups)
    groups, pieces = split_groups(survey, snapshot.groups)
    return replace(snapshot, groups=groups, pieces=pieces, order=order, estimated_saving=saving)


def choose_order(survey: Survey, groups: list[list[InputFile]]) -> tuple[Order, float | None]:
    """Also returns what `job` would save, if a sample was drawn. The same input gives the same."""
    setting = survey.job.optimize.order
    if setting in (False, "window"):
        return "window" if setting else "none", None
    sample = draw_sample(survey, groups)
    saving = estimate_saving(sample) if sample else None
    return "job" if setting == "job" or (saving or 0) >= LEAST_SAVING else "window", saving
