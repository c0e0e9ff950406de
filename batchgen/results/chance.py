"""Says how far an accuracy, and a difference between two, may be chance."""

import math

LEVEL = 0.05
_Z = 1.959964


def interval(right: int, records: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval, which holds for few records and near 0 or 1 too."""
    middle = (right + _Z**2 / 2) / (records + _Z**2)
    half = _Z * math.sqrt(right * (records - right) / records + _Z**2 / 4) / (records + _Z**2)
    return middle - half if right else 0.0, middle + half if right < records else 1.0


def p_value(only_one: int, only_other: int) -> float:
    """Makes McNemar's exact test, from the records that only one of two jobs got right."""
    both = only_one + only_other
    whole = math.lgamma(both + 1) - both * math.log(2)
    fewer = range(min(only_one, only_other) + 1)
    chances = (math.exp(whole - math.lgamma(n + 1) - math.lgamma(both - n + 1)) for n in fewer)
    return min(1.0, 2 * sum(chances))
