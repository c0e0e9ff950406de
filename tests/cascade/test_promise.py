"""The statistics, on paper: many audits of one table, whose true labels are known."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgen.cascade import promise
from batchgen.cascade.promise import NO_LABEL, Findings
from batchgen.spec.job import CascadeSpec

CHOICES = ["a", "b", "c", "rare"]
RECORDS = 4000
RUNS = 300


def table(dice, scoring, error_rate, rare_share=0.0):
    """Returns the main model's labels, the cheap one's, and the scores."""
    main = dice.choice(4, RECORDS, p=[(1 - rare_share) / 3] * 3 + [rare_share])
    is_wrong = dice.random(RECORDS) < error_rate
    cheap = np.where(is_wrong, (main + 1) % 3, main)
    noise = dice.random(RECORDS)
    scores = {
        "good": noise - 0.6 * is_wrong,
        "useless": noise,
        "inverted": noise + 0.6 * is_wrong,
        "tied": np.ones(RECORDS),
    }
    return main, cheap, scores[scoring]


def one_audit(dice, spec, main, cheap, scores):
    """Returns the cut, and which records keep the cheap model's label."""
    rate = promise.sampling_rates(spec, "chat", RECORDS, len(CHOICES)).audit
    is_audited = dice.random(RECORDS) < rate
    tiebreaks = dice.random(RECORDS)
    found = Findings(*(values[is_audited] for values in (main, cheap, scores, tiebreaks)))
    cut = promise.find_cut(1, spec, CHOICES, found, RECORDS, rate)
    return cut, promise.is_before(cut, scores, tiebreaks) & ~is_audited


def missed_share(dice, spec, main, cheap, scores):
    missed = 0
    for _ in range(RUNS):
        _, is_cheap = one_audit(dice, spec, main, cheap, scores)
        labels = np.sum(is_cheap | (main != NO_LABEL))
        missed += np.sum(is_cheap & (cheap != main)) > (1 - spec.agreement) * labels
    return missed / RUNS


def highest_plausible(risk):
    """A procedure that misses at exactly its risk stays below this in 999 of 1,000 tests."""
    return risk + 3.1 * math.sqrt(risk * (1 - risk) / RUNS)


@settings(max_examples=4)
@pytest.mark.parametrize("scoring", ["good", "useless", "inverted", "tied"])
@given(
    seed=st.integers(0, 1000),
    agreement=st.sampled_from([0.9, 0.95, 0.98]),
    confidence=st.sampled_from([0.8, 0.95]),
    excess=st.sampled_from([1.2, 2, 4]),
)
def test_the_promise_holds_at_its_stated_risk(scoring, seed, agreement, confidence, excess):
    dice = np.random.default_rng(seed)
    spec = CascadeSpec(model="m", agreement=agreement, confidence=confidence, recall=0)
    labels = table(dice, scoring, error_rate=excess * (1 - agreement))
    assert missed_share(dice, spec, *labels) <= highest_plausible(1 - confidence)


def test_the_risk_is_used_and_not_wasted():
    dice = np.random.default_rng(0)
    spec = CascadeSpec(model="m", confidence=0.7, recall=0)
    assert 0.12 < missed_share(dice, spec, *table(dice, "useless", 0.12)) < highest_plausible(0.3)


def test_it_holds_when_the_main_model_fails_the_records_that_are_wrong():
    dice = np.random.default_rng(0)
    main, cheap, scores = table(dice, "useless", 0.3)
    main = np.where(main != cheap, NO_LABEL, main)
    spec = CascadeSpec(model="m", recall=0)
    assert missed_share(dice, spec, main, cheap, scores) <= highest_plausible(0.05)


def test_good_scores_leave_the_main_model_little():
    dice = np.random.default_rng(0)
    labels = table(dice, "good", 0.08)
    shares = [one_audit(dice, CascadeSpec(model="m"), *labels)[1].mean() for _ in range(20)]
    assert np.mean(shares) > 0.8


def test_a_label_that_the_cheap_model_is_blind_to_keeps_its_recall():
    dice = np.random.default_rng(0)
    main, cheap, scores = table(dice, "good", 0, rare_share=0.15)
    is_rare = main == CHOICES.index("rare")
    cheap = np.where(is_rare, 0, cheap)
    scores = scores - 0.5 * is_rare

    def recalls(**settings):
        spec = CascadeSpec(model="m", agreement=0.85, **settings)
        runs = [one_audit(dice, spec, main, cheap, scores) for _ in range(100)]
        tested = [is_cheap for cut, is_cheap in runs if cut.labels["rare"].audited >= 30]
        return np.array([1 - is_cheap[is_rare].mean() for is_cheap in tested])

    assert np.median(recalls(recall=0)) < 0.5
    assert np.mean(recalls() < 0.8) <= 0.1


def test_a_named_label_that_is_too_rare_to_test_gives_the_main_model_everything():
    dice = np.random.default_rng(0)
    labels = table(dice, "good", 0.01, rare_share=0.02)
    cut, is_cheap = one_audit(dice, CascadeSpec(model="m"), *labels)
    assert is_cheap.any() and not cut.labels["rare"].is_tested and cut.labels["a"].is_tested
    cut, is_cheap = one_audit(dice, CascadeSpec(model="m", recall={"rare": 0.95}), *labels)
    assert not is_cheap.any() and "`rare`" in cut.why_not and "59 or more" in cut.why_not


@pytest.mark.parametrize(("hits", "tries", "chance"), [(0, 5, 0.5), (3, 40, 0.2), (9, 4, 0.3)])
def test_the_binomial_distribution(hits, tries, chance):
    terms = [
        math.comb(tries, k) * chance**k * (1 - chance) ** (tries - k)
        for k in range(min(hits, tries) + 1)
    ]
    assert promise.at_most(hits, tries, chance) == pytest.approx(sum(terms))
