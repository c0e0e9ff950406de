"""Shares one engine among jobs. One that seeks a record which kills it gets it to itself."""

import asyncio
from typing import Protocol

_LOOK_INTERVAL_S = 0.05


class Sharer(Protocol):
    @property
    def in_flight(self) -> int: ...

    @property
    def has_work(self) -> bool: ...


class Turns:
    def __init__(self) -> None:
        self.sharers: list[Sharer] = []
        self._line: list[Sharer] = []  # those that want the engine to themselves
        self._alone: Sharer | None = None

    def leave(self, sharer: Sharer) -> None:
        self.end_turn(sharer)
        self.sharers.remove(sharer)

    def share_of(self, sharer: Sharer, capacity: int) -> int:
        others = sum(other.has_work for other in self.sharers if other is not sharer)
        return max(1, capacity // (1 + others))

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
