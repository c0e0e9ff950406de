"""Sizes an audit, and finds the cut that keeps the cascade's promise.

The promise needs no assumption about the data or the scores. Put the records in order, surest
first, and call a record wrong if the two models label it differently. Each is audited by chance, at
one rate. For more than `budget` wrong records to lie unseen before the cut, the audit must have hit
at most `allowed` of the first `budget + allowed + 1`. `allowed` is the largest count for which the
binomial distribution gives that a chance of no more than 1 - confidence.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from batchgen.spec.job import CascadeSpec
from batchgen.state.cascade import CheapTask, Cut, LabelTest

NO_LABEL = -1
TRAINING_RECORDS = 1000
# Many labels need more training, if the table can spare it.
_TRAINING_RECORDS_PER_LABEL = 20
_MAX_TRAINING_RECORDS = 2000
_MAX_EXTRA_TRAINING_SHARE = 0.2
MIN_RECORDS_TO_TEST_LABEL = 30
# At a confidence of 0.95, the smallest audit would meet this many wrong labels if there were as
# many as the promise allows. With fewer, the test could allow hardly any.
_MIN_EXPECTED_DISAGREEMENTS = 10
_USUAL_RISK = 0.05
# If the training and the audit would take more of the records than this, there is little to gain.
_MAX_SAMPLED_SHARE = 0.6
# Even random labels fit within the promise for a few records. A cut is used only if this share of
# the audit lies before it, and the cheap model is right about most of that.
_MIN_SURE_SHARE = 0.1


class Rates(NamedTuple):
    training: float
    audit: float  # among the records that are not for training


NO_AUDIT = Rates(0, 0)


@dataclass(frozen=True)
class Findings:
    """Holds the audited records. Each array has an item for each, and a label is an index."""

    main_labels: np.ndarray  # NO_LABEL if the main model failed
    cheap_labels: np.ndarray  # NO_LABEL if the cheap model failed
    scores: np.ndarray  # higher is surer
    tiebreaks: np.ndarray  # of equal scores, the lower comes first


def sampling_rates(spec: CascadeSpec, task: CheapTask, records: int, labels: int) -> Rates:
    """Returns NO_AUDIT if there are too few records to gain."""
    training = _training_records(records, labels) if task == "embedding" else 0
    others = max(0, records - training)
    strictness = max(1, math.log(1 - spec.confidence) / math.log(_USUAL_RISK))
    min_audited = strictness * _MIN_EXPECTED_DISAGREEMENTS / (1 - spec.agreement)
    audited = max(others ** (2 / 3), min_audited)
    if training + audited > _MAX_SAMPLED_SHARE * records:
        return NO_AUDIT
    return Rates(training / records, audited / others)


def find_cut(
    number: int, spec: CascadeSpec, choices: list[str], found: Findings, records: int, rate: float
) -> Cut:
    """`records` counts all that the audit covers, and `rate` is the chance that one is audited."""
    risk = 1 - spec.confidence
    audited = len(found.main_labels)
    has_main_label = found.main_labels != NO_LABEL
    members = np.bincount(found.main_labels[has_main_label], minlength=len(choices)).tolist()
    rules = [
        _label_rule(spec, label, count, risk) for label, count in zip(choices, members, strict=True)
    ]
    # The promise is about labels, and the records that the main model fails get none.
    labelled = records * has_main_label.sum() / max(1, audited)
    budget = int((1 - spec.agreement) * labelled)
    allowed = _largest_count(lambda count: at_most(count, budget + count + 1, rate), risk, audited)

    order = np.lexsort((found.tiebreaks, -found.scores))
    order = order[found.cheap_labels[order] != NO_LABEL]
    walk = _walk(found.main_labels[order], found.cheap_labels[order], allowed, rules)
    why_not = _untested_label(spec, choices, members, rules) or _too_little(walk, allowed, audited)

    tests = {}
    for index, label in enumerate(choices):
        missed = 0 if why_not else walk.missed[index]
        tests[label] = LabelTest(members[index], missed, rules[index].is_tested)
    cut = Cut(number, why_not=why_not, audited=audited, labels=tests)
    if why_not or walk.passed == len(order):
        return cut
    stop = order[walk.passed]
    return replace(cut, score=float(found.scores[stop]), tiebreak=float(found.tiebreaks[stop]))


def is_before(cut: Cut, scores: np.ndarray, tiebreaks: np.ndarray) -> np.ndarray:
    """Returns, for each record, whether the cheap model's label stands."""
    if cut.score is None or cut.tiebreak is None:
        return np.full(len(scores), cut.why_not is None)
    wins_tie = (scores == cut.score) & (tiebreaks < cut.tiebreak)
    return np.asarray((scores > cut.score) | wins_tie)


def at_most(hits: int, tries: int, chance: float) -> float:
    """Returns the binomial distribution function. Each term is made from the one before."""
    counts = np.arange(1, min(hits, tries) + 1)
    log_ratios = np.log((tries - counts + 1) / counts * chance / (1 - chance))
    log_terms = tries * math.log1p(-chance) + np.cumsum([0, *log_ratios])
    return float(np.exp(log_terms).sum())


def _training_records(records: int, labels: int) -> float:
    wanted = min(_TRAINING_RECORDS_PER_LABEL * labels, _MAX_TRAINING_RECORDS)
    return max(TRAINING_RECORDS, min(wanted, _MAX_EXTRA_TRAINING_SHARE * records))


class _LabelRule(NamedTuple):
    max_missed: float  # infinite if the label does not hold the cut back
    is_tested: bool


class _Walk(NamedTuple):
    passed: int  # the audited records before the cut
    disagreements: int  # among them
    missed: list[int]  # by the main model's label


def _label_rule(spec: CascadeSpec, label: str, members: int, risk: float) -> _LabelRule:
    recall = spec.recall_of(label)
    is_too_rare = members < MIN_RECORDS_TO_TEST_LABEL and label not in spec.named_recalls
    if recall == 0 or is_too_rare:
        return _LabelRule(math.inf, is_tested=False)
    allowed = _largest_count(lambda count: at_most(count, members, 1 - recall), risk, members)
    # A recall too high to prove must not protect the label less than a lower one would.
    return _LabelRule(max(0, allowed), is_tested=allowed >= 0)


def _largest_count(chance_of: Callable[[int], float], risk: float, limit: int) -> int:
    """Returns the largest count up to `limit` whose chance is within the risk, or else -1."""
    return bisect.bisect_right(range(limit + 1), risk, key=chance_of) - 1


def _walk(main: np.ndarray, cheap: np.ndarray, allowed: int, rules: list[_LabelRule]) -> _Walk:
    """Goes down the audit, surest first, and stops at the first record that fails a test.

    A record that the main model failed is a disagreement. To leave it out would break the promise.
    """
    missed = [0] * len(rules)
    wrong = np.flatnonzero(main != cheap).tolist()
    for disagreements, index in enumerate(wrong):
        label = int(main[index])
        spoils_label = label != NO_LABEL and missed[label] >= rules[label].max_missed
        if disagreements >= allowed or spoils_label:
            return _Walk(index, disagreements, missed)
        if label != NO_LABEL:
            missed[label] += 1
    return _Walk(len(main), len(wrong), missed)


def _untested_label(
    spec: CascadeSpec, choices: list[str], members: list[int], rules: list[_LabelRule]
) -> str | None:
    for label, recall in spec.named_recalls.items():
        index = choices.index(label)
        if recall and not rules[index].is_tested:
            needed = math.ceil(math.log(1 - spec.confidence) / math.log(recall))
            return (
                f"the audit found {members[index]:,} records with the label `{label}`, and a "
                f"recall of {recall:g} can be proved only with {needed:,} or more"
            )
    return None


def _too_little(walk: _Walk, allowed: int, audited: int) -> str | None:
    if allowed < 0:
        return "the audit had too few labels to prove anything"
    is_mostly_right = 2 * walk.disagreements < walk.passed
    if walk.passed < _MIN_SURE_SHARE * audited or not is_mostly_right:
        return "the cheap model disagreed with it too often, even where it was surest"
    return None
