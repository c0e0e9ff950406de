"""Keeps track of the replicas that fail to start, and decides when the job must end for it."""

import math
from collections import Counter
from dataclasses import dataclass

from batchgen.errors import Failure

MAX_TRIES = 3
FIRST_PAUSE_S = 30.0
_PAUSE_GROWTH = 4.0
# If every replica so far has failed, the job waits this long for those that have no node yet.
_LATECOMERS_S = 600.0


@dataclass(frozen=True)
class StartRules:
    timeout_s: float = math.inf
    expected: int | None = None  # how many replicas the cluster may come to hold; None for all
    pass_number: int = 0  # a run may make several passes, each with engines of its own


class FailedStarts:
    """Counts tries by slot and node, so that a replica on a new node begins again at zero."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._tries: Counter[tuple[str, str]] = Counter()
        self._failing_slots: set[str] = set()
        self._latest_failure: Failure | None = None
        self._latest_failure_at = 0.0

    def expect_more(self, replicas: int) -> None:
        self._expected += replicas

    def is_failing(self, slot: str) -> bool:
        """Tells whether the slot's latest start failed."""
        return slot in self._failing_slots

    def add(self, slot: str, node: str, failure: Failure, now: float, *, is_final: bool) -> None:
        """A failure that `is_final` uses up all of the slot's tries on that node."""
        self._tries[slot, node] += MAX_TRIES if is_final else 1
        self._failing_slots.add(slot)
        self._latest_failure = failure
        self._latest_failure_at = now

    def started(self, slot: str) -> None:
        self._failing_slots.discard(slot)

    def pause_s(self, slot: str, node: str) -> float:
        """Returns how long a new replica waits to start its engine: infinity with no try left."""
        tries = self._tries[slot, node]
        if not tries:
            self._failing_slots.discard(slot)  # if it has failed, that was on another node
            return 0
        if tries >= MAX_TRIES:
            return math.inf
        return FIRST_PAUSE_S * _PAUSE_GROWTH ** (tries - 1)

    def verdict(self, slots_seen: int, now: float) -> Failure | None:
        """Returns the failure to end the job with, should every replica so far be failing.

        Returns None if no start is failing, or if more replicas may still come.
        """
        if not self._failing_slots:
            return None
        if slots_seen >= self._expected or now - self._latest_failure_at > _LATECOMERS_S:
            return self._latest_failure
        return None
