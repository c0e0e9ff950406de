"""Tells a pool's replicas which runs there are, and holds a scheduler for each run."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from batchgen.scheduler.scheduler import Scheduler


class RunClosed(Exception):
    """The run has left the pool."""


class Dispatcher:
    """All of its methods run on one event loop. On Ray, that is an actor beside the owner."""

    def __init__(self, restart: Callable[[Any], None]) -> None:
        self._restart = restart
        self._schedulers: dict[str, Scheduler] = {}
        self._visits: dict[str, Any] = {}  # what a replica does for each run that wants replicas
        self._closed: set[str] = set()
        self._takers: dict[str, str] = {}
        self._outcomes: dict[str, Any] = {}
        self._is_kept = True
        self._has_loaded = False
        self._changed = asyncio.Event()

    # The owner calls these.

    async def open(self, run: str, *arguments: Any, **options: Any) -> None:
        """Takes the arguments of the run's scheduler, up to `restart`."""
        self._schedulers[run] = Scheduler(*arguments, restart=self._restart, **options)  # type: ignore[misc]
        self._announce()

    async def invite(self, run: str, visit: Any, is_kept: bool) -> None:
        """Unless the pool `is_kept`, a replica with nothing to do ends, and frees its GPUs."""
        self._visits[run], self._is_kept = visit, is_kept
        self._announce()

    async def close(self, run: str) -> bool:
        """Returns whether any replica has loaded an engine."""
        self._closed.add(run)
        for of_runs in (self._schedulers, self._visits, self._takers, self._outcomes):
            of_runs.pop(run, None)
        self._announce()
        return self._has_loaded

    async def end(self) -> None:
        self._is_kept = False
        self._announce()

    async def outcome(self, run: str, wait_s: float) -> Any:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: run in self._outcomes), wait_s)
        return self._outcomes.get(run)

    # Replicas call these.

    async def next_runs(self, known: Collection[str], is_idle: bool) -> dict[str, Any] | None:
        """Waits until the runs differ from the `known` ones. None tells the replica to end."""
        await self._until(
            lambda: self._visits.keys() != {*known} or (is_idle and not self._is_kept)
        )
        if self._visits.keys() == {*known}:
            return None
        return {run: None if run in known else visit for run, visit in self._visits.items()}

    async def note_loaded(self) -> None:
        self._has_loaded = True

    async def claim(self, run: str, slot: str) -> str | None:
        """For a visit that one replica makes alone. Returns the slot that had claimed it before."""
        earlier = self._takers.get(run)
        self._takers.setdefault(run, slot)
        return earlier

    async def deliver(self, run: str, outcome: Any) -> None:
        self._outcomes[run] = outcome
        self._announce()

    # So do readers and the driver.

    async def call(self, run: str, method: str, *arguments: Any) -> Any:
        """Calls a method of the run's scheduler. It may overtake the call that opens the run."""
        if run not in self._schedulers:
            await self._until(lambda: run in self._schedulers or run in self._closed)
        if run in self._closed:
            raise RunClosed(run)
        return await getattr(self._schedulers[run], method)(*arguments)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
