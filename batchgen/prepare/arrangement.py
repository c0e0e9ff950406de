"""Decides how a snapshot's files are ordered, and which of them are split."""

from collections.abc import Sequence
from dataclasses import replace

from batchgen.look.aliases import first_alias
from batchgen.order.draws import draw_sample
from batchgen.order.estimate import estimate_saving
from batchgen.prepare.pieces import split_groups
from batchgen.render.selection import fraction_for_count
from batchgen.sources.look import Look
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile, Order, Snapshot

# For less than this, ordering the whole job is not worth the later start.
LEAST_SAVING = 0.1


def arranged(job: Job, snapshot: Snapshot, earlier: Sequence[Snapshot], look: Look) -> Snapshot:
    """`look` is at its files. Those that are added later are sampled at the rate of the first."""
    fraction = next((one.sample_fraction for one in earlier if one.sample_fraction), None)
    snapshot = replace(snapshot, sample_fraction=fraction or fraction_for_count(job, look))
    alias = next((one.alias for one in earlier if one.alias), None) or first_alias(job, look)
    snapshot = replace(snapshot, alias=alias)
    order, saving = choose_order(job, snapshot.groups, look)
    groups, pieces = split_groups(job, snapshot.groups)
    return replace(snapshot, groups=groups, pieces=pieces, order=order, estimated_saving=saving)


def choose_order(job: Job, groups: list[list[InputFile]], look: Look) -> tuple[Order, float | None]:
    """Also returns what `job` would save, if a sample was drawn. The same input gives the same."""
    setting = job.optimize.order
    if setting in (False, "window"):
        return "window" if setting else "none", None
    sample = draw_sample(job, groups, look)
    saving = estimate_saving(sample) if sample else None
    return "job" if setting == "job" or (saving or 0) >= LEAST_SAVING else "window", saving
