"""Finds the record that kills an engine, by running the suspects in halves and then alone."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

# A record is quarantined once it has been alone in two deaths of its engine, or three of its
# replica, whose cause is less certain.
ENGINE_DEATH_BLAME = 3
REPLICA_DEATH_BLAME = 2
QUARANTINE_BLAME = 6
# A task on which this many replicas have died may hold a record that kills them.
SUSPICIOUS_DEATHS = 2


class Suspect(Protocol):
    blame: int


Item = TypeVar("Item", bound=Suspect)


@dataclass
class _Search:
    smallest_fatal_batch: int
    deaths: int = 0
    found_culprit: bool = False


class Isolation(Generic[Item]):
    """While it holds batches, each must have the engine to itself."""

    def __init__(self) -> None:
        self.batches: deque[list[Item]] = deque()
        self._search: _Search | None = None

    def died_with(self, suspects: list[Item], weight: int = ENGINE_DEATH_BLAME) -> Item | None:
        """Queue the suspects' next trials. Returns the one that is now proven culprit, if any."""
        if not suspects:
            return None
        search = self._search = self._search or _Search(len(suspects))
        search.deaths += 1
        search.smallest_fatal_batch = min(search.smallest_fatal_batch, len(suspects))
        if len(suspects) > 1:
            middle = len(suspects) // 2
            self.batches.extendleft([suspects[middle:], suspects[:middle]])
            return None
        suspects[0].blame += weight
        if suspects[0].blame < QUARANTINE_BLAME:
            self.batches.appendleft(suspects)
            return None
        search.found_culprit = True
        return suspects[0]

    def conclude(self, limit: int) -> int | None:
        """Ends a search. Returns a lower limit if no record was to blame and the load may be."""
        search, self._search = self._search, None
        if search is None or search.found_culprit or search.smallest_fatal_batch == 1:
            return None
        return (limit if search.deaths == 1 else search.smallest_fatal_batch) // 2
