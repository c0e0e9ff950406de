"""The search that stops early, against weighing every label in full, on made-up models."""

import math
import random

import pytest

from batchgen.engines.label_tree import LabelSearch, LabelTree
from batchgen.requests.likelihood import MIN_LABEL_WEIGHT

END = 0
TOKENS = range(6)


def made_up(seed, sharpness):
    """Returns a model, which gives each next token's log-probability after a prefix."""

    def model(prefix):
        dice = random.Random(f"{seed} {prefix}")
        logits = [dice.gauss(0, sharpness) for _ in TOKENS]
        total = math.log(sum(map(math.exp, logits)))
        return {token: logit - total for token, logit in enumerate(logits)}

    return model


def searched(spellings, has_end, model):
    search = LabelSearch(LabelTree(tuple(spellings), has_end))
    asked = []
    while prefixes := search.next_prefixes():
        for prefix in prefixes:
            search.add(prefix, model(prefix))
        asked += prefixes
    return search, asked


def exhaustive(spellings, has_end, model):
    """Returns the shares, and the labels' weight."""
    steps = {one: [model(one[:n])[token] for n, token in enumerate(one)] for one in spellings}
    weights = {one: math.exp(sum(steps[one])) for one in spellings}
    for one in sorted(spellings, key=len, reverse=True):
        longer = [other for other in spellings if other != one and other[: len(one)] == one]
        weights[one] -= sum(weights[other] for other in longer)
    best = {}
    for one in spellings:
        weight = math.exp(steps[one][0] + (steps[one][-1] if has_end else 0))
        best[one[0]] = max(best.get(one[0], 0), weight)
    return [weight / sum(weights.values()) for weight in weights.values()], sum(best.values())


@pytest.mark.parametrize("has_end", [True, False])
@pytest.mark.parametrize("sharpness", [0.5, 3, 9])
def test_shares_and_failures_are_those_of_weighing_every_label(has_end, sharpness):
    requests = prefixes = 0
    for seed in range(150):
        dice, model = random.Random(seed), made_up(seed, sharpness)
        lengths = [dice.randint(1, 5) for _ in range(dice.randint(1, 25))]
        spellings = sorted({tuple(dice.choices(TOKENS[1:], k=length)) for length in lengths})
        if has_end:
            spellings = [(*spelling, END) for spelling in spellings]
        search, asked = searched(spellings, has_end, model)
        shares, weight = exhaustive(spellings, has_end, model)
        assert search.shares() == pytest.approx(shares, abs=0.005), seed
        assert sum(search.shares()) == pytest.approx(1)
        assert search.label_weight() <= weight * (1 + 1e-9)
        assert (search.label_weight() < MIN_LABEL_WEIGHT) == (weight < MIN_LABEL_WEIGHT), seed
        requests += len(asked)
        prefixes += len({one[:length] for one in spellings for length in range(len(one))})
    assert requests < prefixes * (1 if sharpness < 1 else 0.6)


def test_a_sure_model_is_asked_about_one_label_and_the_others_still_rank():
    def model(prefix):
        return {END: -0.1, 1: -0.01, 2: -8, 3: -12}

    search, asked = searched([(1, END), (2, 2, END), (3, 3, END)], True, model)
    first, second, third = search.shares()
    assert asked == [(), (1,)]
    assert first > 0.999 > second > third > 0


def test_a_label_that_cannot_move_a_share_is_followed_if_it_saves_the_row():
    table = {(): {1: -1, 2: -1}, (1,): {END: -20}, (2,): {2: -40}, (2, 2): {END: 0}}
    search, _ = searched([(1, END), (2, 2, END)], True, table.get)
    assert search.label_weight() == pytest.approx(math.exp(-1))


def test_weights_too_small_for_a_float_still_give_shares():
    search, _ = searched([(1, END), (2, END)], True, lambda _: dict.fromkeys(TOKENS, -9999.0))
    assert search.shares() == [0.5, 0.5]
