"""Sums up a job's audits, and words them for the summary and the report."""

import math
from typing import NamedTuple

from batchgen.results.summary import CascadeSummary, LabelAudit, Summary
from batchgen.state.cascade import Cascade
from batchgen.state.spending import Spending
from batchgen.state.tally import Tally


class Fact(NamedTuple):
    heading: str
    sentence: str


def cascade_summary(
    cascade: Cascade, tally: Tally, earlier: CascadeSummary | None
) -> CascadeSummary:
    """Only a run knows the prices, so `saved_cost` is that of the `earlier` summary."""
    cuts = list(cascade.cuts.values())
    cheap = min(tally.cheap, tally.ok)
    return CascadeSummary(
        model=cascade.spec.model,
        agreement=cascade.spec.agreement,
        confidence=cascade.spec.confidence,
        main=tally.ok - cheap,
        cheap=cheap,
        audits=sum(1 for cut in cuts if cut.audited),
        audited=sum(cut.audited for cut in cuts),
        trained=sum(cut.trained for cut in cuts),
        labels={label: _label_audit(cascade, label) for label in cascade.choices},
        reason=_reason(cascade),
        saved_tokens=saved(cascade).tokens,
        saved_cost=earlier.saved_cost if earlier else None,
    )


def saved(cascade: Cascade) -> Spending:
    """Estimates what the main model would have spent on the cheap model's rows."""
    labellings = cascade.labellings.values()
    return Spending(
        prompt_tokens=sum(labelling.saved_prompt_tokens for labelling in labellings),
        completion_tokens=sum(labelling.saved_completion_tokens for labelling in labellings),
    )


def _reason(cascade: Cascade) -> str | None:
    if not cascade.cuts:
        return None
    cut = cascade.cuts[max(cascade.cuts)]
    labelling = cascade.labellings.get(cut.number)
    if cut.why_not or labelling is None:
        return cut.why_not
    if any(answered.cheap for answered in labelling.tasks.values()):
        return None
    return "the records repeat each other, so its answers to the sample covered the easy ones"


def _label_audit(cascade: Cascade, label: str) -> LabelAudit:
    """An audit after which the main model answered everything counts only if all were such."""
    with_audit = [cut for cut in cascade.cuts.values() if cut.labels]
    used = [cut for cut in with_audit if cut.why_not is None]
    tests = [cut.labels[label] for cut in used or with_audit]
    audited = sum(test.audited for test in tests)
    missed = sum(test.missed for test in tests)
    return LabelAudit(
        audited=audited,
        recall=round(1 - missed / audited, 4) if audited else None,
        tested=bool(tests) and all(test.is_tested for test in tests),
        promised=cascade.spec.recall_of(label),
    )


def facts_about(summary: Summary) -> list[Fact]:
    """Returns all but each label's figures, which the caller lays out."""
    cascade = summary.cascade
    assert cascade
    answered = (
        f"The main model labelled {cascade.main:,} rows. "
        f"The cheap one, {cascade.model}, labelled {cascade.cheap:,}."
    )
    facts = [Fact("cascade", answered)]
    if cascade.reason:
        records = "the records added last" if cascade.cheap else "all the records"
        facts.append(Fact("", f"The main model was given {records}, because {cascade.reason}."))
    if cascade.cheap:
        facts.append(Fact("promise", _promise(cascade)))
    if cascade.audited:
        sample = f"The main model answered {cascade.audited:,} random records for the audit"
        if cascade.trained:
            sample += f", and {cascade.trained:,} for training"
        facts.append(Fact("audit", f"{sample}."))
    if cascade.cheap:
        facts.append(Fact("saved", _saving(summary, cascade)))
    return facts


def percent(share: float) -> str:
    """Rounds down, so that 99.96% is never shown as 100%."""
    return f"{math.floor(round(share * 10_000, 6)) / 100:g}%"


def _promise(cascade: CascadeSummary) -> str:
    promise = (
        f"With {percent(cascade.confidence)} confidence, at least {percent(cascade.agreement)} of "
        "the labels are those that the main model would give."
    )
    if cascade.audits > 1:
        promise += f" That holds for each of the {cascade.audits:,} audited additions by itself."
    return promise


def _saving(summary: Summary, cascade: CascadeSummary) -> str:
    share = cascade.cheap / (cascade.cheap + cascade.main)
    return (
        f"The main model was spared {share:.0%} of the rows, or about {cascade.saved_tokens:,} "
        f"tokens. The cheap model used {summary.spent.cheap_tokens:,}."
    )
