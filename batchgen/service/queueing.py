"""Decides which batches run now, and whose turn it is on the GPUs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

# For each team and model. Each takes a thread here and a worker on every replica.
MAX_RUNNING = 16
# The other places are kept for small batches.
MAX_LARGE = 4
LARGE_REQUESTS = 1000
# Loading a model takes minutes, so a turn is long.
TURN_S = 900.0


class Entry(NamedTuple):
    id: str  # these sort by expiry
    team: str
    model: str
    requests: int


def to_start(waiting: Iterable[Entry], running: Collection[Entry]) -> list[Entry]:
    taken = Counter((one.team, one.model) for one in running)
    large = Counter((one.team, one.model) for one in running if one.requests > LARGE_REQUESTS)
    chosen = []
    for one in sorted(waiting):
        lane, is_large = (one.team, one.model), one.requests > LARGE_REQUESTS
        if taken[lane] < MAX_RUNNING and not (is_large and large[lane] >= MAX_LARGE):
            taken[lane] += 1
            large[lane] += is_large
            chosen.append(one)
    return chosen


class ModelTurns:
    def __init__(self, fit_together: Callable[[list[str]], bool]) -> None:
        self._fit_together = fit_together
        self._on: dict[str, float] = {}  # since when
        self._line: list[str] = []

    def models_on(self, wanted: Iterable[str], now: float) -> set[str]:
        """Takes the models that have work, most urgent first. Returns those that may run."""
        wanted = list(dict.fromkeys(wanted))
        self._on = {model: since for model, since in self._on.items() if model in wanted}
        line = (model for model in dict.fromkeys([*self._line, *wanted]) if model in wanted)
        self._line = []
        for model in [one for one in line if one not in self._on]:
            rivals = [one for one in self._on if not self._fit_together([one, model])] or self._on
            staying = [m for m in self._on if m not in rivals or now - self._on[m] < TURN_S]
            if not self._on or self._fit_together([*self._on, model]):
                self._on[model] = now
            elif not staying or self._fit_together([*staying, model]):
                self._on = {one: self._on[one] for one in staying} | {model: now}
            else:
                self._line.append(model)
        return set(self._on)
