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
        """`restart` is given a replica's actor, and replaces that replica with a new one."""
        self._restart = restart
        # All four are by the run's name.
        self._schedulers: dict[str, Scheduler] = {}
        self._visits: dict[str, Any] = {}  # the async function that a replica calls for the run
        self._claimed_by: dict[str, str] = {}  # a slot
        self._outcomes: dict[str, Any] = {}
        self._closed: set[str] = set()
        self._is_kept = True
        self._has_loaded = False
        self._changed = asyncio.Event()

    # The owner calls these.

    async def open(self, run: str, *arguments: Any, **options: Any) -> None:
        """Makes the run's scheduler. The arguments are those of `Scheduler`, except `restart`."""
        self._schedulers[run] = Scheduler(*arguments, restart=self._restart, **options)  # type: ignore[misc]
        self._announce()

    async def invite(self, run: str, visit: Any, is_kept: bool) -> None:
        """Has every replica call `visit` for this run.

        Unless the pool `is_kept`, a replica with nothing left to do ends, and frees its GPUs.
        """
        self._visits[run] = visit
        self._is_kept = is_kept
        self._announce()

    async def close(self, run: str) -> bool:
        """Forgets the run. Returns whether any replica of the pool has loaded an engine."""
        self._closed.add(run)
        for by_run in (self._schedulers, self._visits, self._claimed_by, self._outcomes):
            by_run.pop(run, None)
        self._announce()
        return self._has_loaded

    async def end(self) -> None:
        """Has each replica end once it is idle."""
        self._is_kept = False
        self._announce()

    async def outcome(self, run: str, wait_s: float) -> Any:
        """Returns what a replica has delivered for the run, or None if nothing comes in time."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: run in self._outcomes), wait_s)
        return self._outcomes.get(run)

    # Replicas call these.

    async def next_runs(self, known: Collection[str], is_idle: bool) -> dict[str, Any] | None:
        """Waits until the runs differ from the `known` ones, and returns them all.

        Only a new run comes with its visit. Returns None if the replica should end.
        """

        def have_runs_changed() -> bool:
            return self._visits.keys() != set(known)

        def should_end() -> bool:
            return is_idle and not self._is_kept

        await self._until(lambda: have_runs_changed() or should_end())
        if not have_runs_changed():
            return None
        return {run: None if run in known else visit for run, visit in self._visits.items()}

    async def note_loaded(self) -> None:
        self._has_loaded = True

    async def claim(self, run: str, slot: str) -> str | None:
        """Claims a run that needs only one replica, such as a preview.

        Returns None to the first caller, and the first caller's slot to all later ones.
        """
        earlier = self._claimed_by.get(run)
        self._claimed_by.setdefault(run, slot)
        return earlier

    async def deliver(self, run: str, outcome: Any) -> None:
        self._outcomes[run] = outcome
        self._announce()

    # Replicas, readers and the driver call this.

    async def call(self, run: str, method: str, *arguments: Any) -> Any:
        """Calls a method of the run's scheduler. A call that arrives before `open` waits for it."""
        if run not in self._schedulers:
            await self._until(lambda: run in self._schedulers or run in self._closed)
        if run in self._closed:
            raise RunClosed(run)
        return await getattr(self._schedulers[run], method)(*arguments)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
