"""Works out each engine's state from its runs' summaries. An engine with no work is not asked."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from batchgen.errors import BatchgenError, LimitError, PoisonRecordsError, StorageError
from batchgen.results.summary import ReplicaStatus, Summary

EngineState = Literal["unloaded", "starting", "running", "idle", "down"]

# An engine that turns requests away, and answers none for this long, is down and not just busy.
MAX_SILENCE_S = 15.0
# A refusal comes at once, so an engine that has held requests for this long has accepted them.
MAX_REFUSAL_S = 3.0


class RunStopped(BatchgenError):
    """The service has stopped the run."""


_NOT_THE_ENGINES_FAULT = (RunStopped, LimitError, PoisonRecordsError, StorageError)


class _Spell:
    """Measures how long something has been true without a break."""

    def __init__(self) -> None:
        self._since: float | None = None

    def length_s(self, now: float, *, goes_on: bool) -> float:
        if not goes_on:
            self._since = None
            return 0
        if self._since is None:
            self._since = now
        return now - self._since


class RunWatch:
    """Holds what one run has seen of its engine."""

    def __init__(self, *, is_server: bool) -> None:
        """An engine that `is_server` has no model to load, so it should answer at once."""
        self._is_server = is_server
        self._answers = 0
        self._restarts = 0
        self._holding = _Spell()
        self._silence = _Spell()
        self._has_died = False
        self.has_begun = False
        self.is_down = False
        self.is_working = False  # the engine holds its requests, or has just answered some
        self.has_started = False  # the engine has answered its warm-up

    def see(self, summary: Summary, now: float) -> None:
        replicas = summary.replicas
        answers = sum(replica.records for replica in replicas)
        has_new_answers = answers > self._answers
        has_restarted = summary.engine_restarts > self._restarts
        self._answers = answers
        self._restarts = summary.engine_restarts

        # Answers that are reported along with a restart may have come before it.
        has_requests = any(replica.in_flight for replica in replicas)
        is_busy = has_requests or (has_new_answers and not has_restarted)
        if is_busy:
            self._has_died = False
        elif has_restarted:
            self._has_died = True

        # A replica still counts as throttled for a while after the refusals have ended.
        has_accepted = self._holding.length_s(now, goes_on=has_requests) >= MAX_REFUSAL_S
        is_turned_away = bool(replicas) and all(map(self._is_turned_away, replicas))
        has_work = summary.records.total > 0
        gets_nowhere = has_work and is_turned_away and not (has_new_answers or has_accepted)
        is_silent = self._silence.length_s(now, goes_on=gets_nowhere) >= MAX_SILENCE_S

        self.has_begun = True
        self.is_down = self._has_died or is_silent
        self.is_working = is_busy and not is_silent
        self.has_started = any(replica.first_request_at for replica in replicas)

    def _is_turned_away(self, replica: ReplicaStatus) -> bool:
        if replica.is_throttled:
            return True
        return self._is_server and replica.first_request_at is None


class EngineStates:
    """Each run reports from its own thread."""

    def __init__(self, is_loaded: Callable[[str], bool]) -> None:
        self._is_loaded = is_loaded
        self._watches: dict[RunWatch, str] = {}  # with the model of each
        self._down: set[str] = set()  # the models that have not worked since a run found them down
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, model: str, *, is_server: bool) -> Iterator[RunWatch]:
        """Takes note of how the run ends, too."""
        watch = RunWatch(is_server=is_server)
        with self._lock:
            self._watches[watch] = model
        try:
            yield watch
        except _NOT_THE_ENGINES_FAULT:
            raise
        except Exception:
            if watch.has_begun and not watch.is_working:
                self._down.add(model)
            raise
        else:
            self._down.discard(model)  # a short run may end before a summary shows it at work
        finally:
            with self._lock:
                del self._watches[watch]

    def see(self, watch: RunWatch, summary: Summary, now: float) -> None:
        with self._lock:
            watch.see(summary, now)
            if watch.is_working:
                self._down.discard(self._watches[watch])
            elif watch.is_down:
                self._down.add(self._watches[watch])

    def state_of(self, model: str) -> EngineState:
        with self._lock:
            watches = [watch for watch, watched in self._watches.items() if watched == model]
            if any(watch.is_working for watch in watches):
                return "running"
            if model in self._down:
                return "down"
            if any(watch.has_started for watch in watches):
                return "running"
        if watches:
            return "starting"
        return "idle" if self._is_loaded(model) else "unloaded"
