"""Says how far an accuracy, or the difference between two, may be due to chance."""

import math

LEVEL = 0.05  # a difference with a lower p-value is more than chance
_Z = 1.959964  # 95% of a normal distribution is within this many standard deviations


def wilson_interval(right: int, records: int) -> tuple[float, float]:
    """Returns an accuracy's 95% interval, which holds for few records and near 0 or 1 too."""
    wrong = records - right
    middle = (right + _Z**2 / 2) / (records + _Z**2)
    margin = _Z * math.sqrt(right * wrong / records + _Z**2 / 4) / (records + _Z**2)
    # At the ends, rounding would leave a bound just off 0 or 1.
    low = middle - margin if right > 0 else 0.0
    high = middle + margin if wrong > 0 else 1.0
    return low, high


def mcnemar_p_value(only_a_right: int, only_b_right: int) -> float:
    """Makes McNemar's exact test, from the records that only one of two jobs got right.

    It returns the chance that tosses of a fair coin would split them at least as unevenly.
    """
    tosses = only_a_right + only_b_right
    # The binomial terms are worked out as logarithms, since their factorials would overflow.
    log_scale = math.lgamma(tosses + 1) - tosses * math.log(2)
    tail = (
        math.exp(log_scale - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1))
        for heads in range(min(only_a_right, only_b_right) + 1)
    )
    return min(1.0, 2 * sum(tail))
