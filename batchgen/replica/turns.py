"""Shares one engine among jobs. One that seeks a record which kills it gets it to itself."""

import asyncio
import random
import time
from typing import Protocol

from batchgen.replica.shares import Wish, shares

_LOOK_INTERVAL_S = 0.05
_SHARES_LAST_S = 0.01


class Sharer(Protocol):
    @property
    def in_flight(self) -> int: ...

    @property
    def wish(self) -> Wish: ...

    def wake(self) -> None:
        """Has it send what it now may."""


class Turns:
    def __init__(self) -> None:
        self.sharers: list[Sharer] = []
        self._line: list[Sharer] = []  # those that want the engine to themselves
        self._alone: Sharer | None = None
        self._shares: dict[Sharer, tuple[int, int]] = {}  # whole places, and one more by lot
        self._shared_at = 0.0

    def leave(self, sharer: Sharer) -> None:
        self.end_turn(sharer)
        self.sharers.remove(sharer)
        self._shares.pop(sharer, None)
        self._shared_at = 0.0
        for other in self.sharers:
            other.wake()

    def share_of(self, sharer: Sharer, capacity: int) -> int:
        """Parts of a place are drawn by lot, and are taken only while the engine has room."""
        if len(self.sharers) < 2:
            return capacity
        if sharer not in self._shares or time.monotonic() > self._shared_at + _SHARES_LAST_S:
            self._share_out(capacity)
        whole, lot = self._shares.get(sharer, (0, 0))
        has_room = lot and sum(one.in_flight for one in self.sharers) < capacity
        return whole + bool(has_room)

    def wake_others(self, sharer: Sharer | None = None) -> None:
        for other, share in self._shares.items():
            if other is not sharer and other.in_flight < min(sum(share), other.wish.places):
                other.wake()

    def _share_out(self, capacity: int) -> None:
        self._shares, self._shared_at, lots = {}, time.monotonic(), random.random()
        exact = shares(capacity, [one.wish for one in self.sharers])
        for sharer, share in zip(self.sharers, exact, strict=True):
            whole, part = divmod(round(share, 6), 1)
            won, lots = divmod(lots + part, 1)
            self._shares[sharer] = int(whole), int(won)
        self.wake_others()

    def may_send(self, sharer: Sharer) -> bool:
        return not self._line or self._line[0] is sharer

    async def until_free(self, sharer: Sharer) -> None:
        while not self.may_send(sharer):
            await asyncio.sleep(_LOOK_INTERVAL_S)

    def take_turn(self, sharer: Sharer) -> bool:
        """Joins the line. Tells whether the others' requests have ended, and none will follow."""
        if sharer not in self._line:
            self._line.append(sharer)
        others = (other for other in self.sharers if other is not sharer)
        if self._line[0] is sharer and not any(other.in_flight for other in others):
            self._alone = sharer
        return self._alone is sharer

    def end_turn(self, sharer: Sharer) -> None:
        self._line = [other for other in self._line if other is not sharer]
        self._alone = None if self._alone is sharer else self._alone

    def is_alone(self, sharer: Sharer) -> bool:
        """Only then does a death of the engine say anything about this job's records."""
        return self._alone is sharer or len(self.sharers) == 1
