"""Keeps track of the replicas that fail to start, and decides when the job must end for it."""

import math
from collections import Counter
from dataclasses import dataclass

from batchgen.errors import Failure

MAX_TRIES = 3
FIRST_PAUSE_S = 30.0
# If every replica so far has failed, those whose nodes have yet to come get this long.
_LATECOMERS_S = 600.0


@dataclass(frozen=True)
class StartRules:
    timeout_s: float = math.inf
    expected: int | None = None  # how many replicas the cluster may come to hold; None for all
    pass_number: int = 0  # a run may make several passes, each with engines of its own


class FailedStarts:
    """Counts by slot and node, so that a replica which moves gets its tries anew."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._tries: Counter[tuple[str, str]] = Counter()
        self._failing: dict[str, str] = {}  # the node of each slot whose latest start failed
        self._latest: tuple[Failure, float] | None = None

    def __contains__(self, slot: str) -> bool:
        return slot in self._failing

    def add(self, slot: str, node: str, failure: Failure, now: float, *, is_final: bool) -> None:
        self._tries[slot, node] += MAX_TRIES if is_final else 1
        self._failing[slot], self._latest = node, (failure, now)

    def started(self, slot: str) -> None:
        self._failing.pop(slot, None)

    def pause_s(self, slot: str, node: str) -> float:
        """Returns how long a new replica waits before it starts its engine: maybe for ever."""
        if not (tries := self._tries[slot, node]):
            self.started(slot)
            return 0
        return FIRST_PAUSE_S * 4.0 ** (tries - 1) if tries < MAX_TRIES else math.inf

    def verdict(self, slots_seen: int, now: float) -> Failure | None:
        """Ask this when no replica that is left can work. Returns why the job ends, if it does."""
        if not self._failing or not self._latest:
            return None
        failure, at = self._latest
        return failure if slots_seen >= self._expected or now - at > _LATECOMERS_S else None
