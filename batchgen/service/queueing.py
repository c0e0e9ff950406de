"""Decides which batches run now, and which models have the GPUs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

# Batches that run at once, for each team and model. Each takes a thread here, and a worker on
# every replica.
MAX_RUNNING = 16
# Only this many of them may be large, so that there is always room for small ones.
MAX_LARGE = 4
LARGE_REQUESTS = 1000
# How long a model keeps its GPUs while another waits. It is long, as loading takes minutes.
TIME_SLICE_S = 900.0


class Entry(NamedTuple):
    """Stands for a batch that runs, or waits to."""

    id: str  # these sort by expiry
    team: str
    model: str
    requests: int

    @property
    def queue(self) -> tuple[str, str]:
        return self.team, self.model

    @property
    def is_large(self) -> bool:
        return self.requests > LARGE_REQUESTS


def to_start(waiting: Iterable[Entry], running: Collection[Entry]) -> list[Entry]:
    """Returns the waiting batches for which there is room, the first to expire first."""
    counts = Counter(entry.queue for entry in running)
    large_counts = Counter(entry.queue for entry in running if entry.is_large)
    chosen = []
    for entry in sorted(waiting):
        if counts[entry.queue] >= MAX_RUNNING:
            continue
        if entry.is_large:
            if large_counts[entry.queue] >= MAX_LARGE:
                continue
            large_counts[entry.queue] += 1
        counts[entry.queue] += 1
        chosen.append(entry)
    return chosen


class ModelRotation:
    """Gives the GPUs to models that do not fit on them together, for a time slice each."""

    def __init__(self, fit_together: Callable[[list[str]], bool]) -> None:
        self._fit_together = fit_together
        self._active_since: dict[str, float] = {}
        self._waiting: list[str] = []  # the one that has waited longest is first

    def active_models(self, wanted: Iterable[str], now: float) -> set[str]:
        """Takes the models that have work, most urgent first. Returns those that may run."""
        wanted = list(dict.fromkeys(wanted))
        self._keep_only(wanted)
        candidates = [
            model
            for model in dict.fromkeys([*self._waiting, *wanted])
            if model in wanted and model not in self._active_since
        ]
        self._waiting = []
        for model in candidates:
            if self._make_room_for(model, now):
                self._active_since[model] = now
            else:
                self._waiting.append(model)
        return set(self._active_since)

    def _make_room_for(self, model: str, now: float) -> bool:
        """Returns whether the model fits, if need be in place of those whose time is up."""
        active = list(self._active_since)
        if self._fits_beside(active, model):
            return True
        in_the_way = [other for other in active if not self._fit_together([other, model])]
        if not in_the_way:  # it fits beside any one of them, but not beside all
            in_the_way = active
        leaving = [other for other in in_the_way if now - self._active_since[other] >= TIME_SLICE_S]
        staying = [other for other in active if other not in leaving]
        if not self._fits_beside(staying, model):
            return False
        self._keep_only(staying)
        return True

    def _fits_beside(self, others: list[str], model: str) -> bool:
        return not others or self._fit_together([*others, model])

    def _keep_only(self, models: list[str]) -> None:
        self._active_since = {
            model: since for model, since in self._active_since.items() if model in models
        }
