"""Finds the poison record that kills an engine, by running the suspects in halves and then alone.

A batch of suspects that is being run is a trial. With one job on the engine, a trial runs alone.
With several, the others are held for only a few seconds, and get their time after each restart.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchgen.errors import PoisonRecordsError
from batchgen.replica.pacing import Ceiling
from batchgen.replica.suspects import CERTAIN_BLAME, UNCERTAIN_BLAME, halves
from batchgen.replica.tasks import PendingRequest

if TYPE_CHECKING:
    from batchgen.replica.active_job import ActiveJob

# Other jobs wait this long for a trial. For the first half, it waits for their requests to end.
MAX_HOLD_S = 2.0
# Then they have the engine for this long, or for as long as it takes to start.
_MIN_OPEN_S = 4.0
# On a shared engine, a job is ended at this many poison records. Once it has one, it is also
# ended at this many deaths.
MAX_SHARED_POISON_RECORDS = 3
MAX_SHARED_DEATHS = 12

Batch = dict["ActiveJob", list[PendingRequest]]


@dataclass
class _Search:
    smallest_fatal_load: float = math.inf
    deaths: int = 0
    may_be_load: bool = True  # no record has been found, and none has left the search untried


class Isolation:
    def __init__(self) -> None:
        self.ceiling = Ceiling()
        self._batches: deque[Batch] = deque()
        self._trial: list[ActiveJob] = []  # the jobs that have a part in it
        self._search: _Search | None = None
        # The engine died with only their suspects in question, so their other requests wait.
        self._accused: set[ActiveJob] = set()
        self._holding_since: float | None = None
        self._is_trial_overdue = False
        self._owed_s = 0.0  # to the other jobs, once the engine is back
        self._open_until = 0.0
        self._shared_deaths: Counter[ActiveJob] = Counter()
        self._shared_poison_records: Counter[ActiveJob] = Counter()

    def suspects_of(self, job: "ActiveJob") -> list[PendingRequest]:
        return [pending for batch in self._batches for pending in batch.get(job, ())]

    def has_suspects(self, job: "ActiveJob") -> bool:
        return bool(self._batches) and any(job in batch for batch in self._batches)

    def add(self, job: "ActiveJob", suspects: list[PendingRequest]) -> None:
        """Takes requests that may have killed an earlier replica, as one batch."""
        self._batches.append({job: suspects})
        self._accused.add(job)

    def is_last(self, job: "ActiveJob", suspects: list[PendingRequest]) -> bool:
        """Tells whether that list is the last batch, so that more may still join it."""
        return bool(self._batches) and self._batches[-1].get(job) is suspects

    def forget(self, job: "ActiveJob", unwanted: Collection[PendingRequest]) -> None:
        for batch in self._batches:
            if job in batch:
                batch[job] = [pending for pending in batch[job] if pending not in unwanted]
                if not batch[job]:
                    del batch[job]
                    self._rule_out_load()
        self._batches = deque(filter(None, self._batches))

    def forget_job(self, job: "ActiveJob") -> None:
        self.forget(job, set(self.suspects_of(job)))
        if job in self._trial:
            self._trial.remove(job)
            self._is_trial_overdue &= bool(self._trial)
            self._rule_out_load()
        self._accused.discard(job)
        del self._shared_deaths[job]
        del self._shared_poison_records[job]

    def admit(self, jobs: Sequence["ActiveJob"], capacity: int) -> Sequence["ActiveJob"]:
        """Starts the next trial if it is due. Returns the jobs that may send other requests."""
        if self._trial and not any(job.queue.is_on_trial for job in self._trial):
            for job in self._end_trial():
                job.suspects.note([])
        if not (self._batches or self._trial):
            self._end_search(capacity)
            return jobs

        now = time.monotonic()
        self._accused &= {job for job in jobs if job in self._trial or self.has_suspects(job)}
        others = [job for job in jobs if job not in self._accused]
        if self._owed_s or self._is_trial_overdue:
            self._open_until = now + max(self._owed_s, _MIN_OPEN_S)
            self._owed_s = 0
        if now < self._open_until and any(job.queue.in_flight or job.queue.ready for job in others):
            self._holding_since = None
            return others

        if self._holding_since is None:
            self._holding_since = now
        is_shared = sum(job.has_work for job in jobs) > 1
        held_s = now - self._holding_since if is_shared else 0
        is_idle = not any(job.queue.in_flight for job in jobs)
        if not self._trial and (is_idle or held_s > MAX_HOLD_S / 2):
            self._start_trial(capacity)
        if held_s <= MAX_HOLD_S:
            return []
        self._is_trial_overdue = True
        self._release_unaccused()
        return others

    def after_death(
        self, jobs: Sequence["ActiveJob"], in_flight: Batch, cause: str, start_s: float
    ) -> None:
        """Takes the requests that were in flight. A trial among them is taken to be the cause."""
        is_shared = sum(job in in_flight or job.has_work for job in jobs) > 1
        unsent = {
            job: job.suspects.withdraw_trial() for job in self._end_trial() if job.queue.trial
        }
        if unsent:
            self._batches.appendleft(unsent)
        self._holding_since = None
        self._open_until = 0
        suspects = _on_trial(in_flight) or in_flight
        for job, requests in in_flight.items():
            own = set(suspects.get(job, ()))
            job.suspects.release([pending for pending in requests if pending not in own])
        if not suspects:
            return

        load = sum(map(len, in_flight.values()))
        search = self._search = self._search or _Search()
        search.deaths += 1
        search.smallest_fatal_load = min(search.smallest_fatal_load, load)
        if len(suspects) > 1:
            for half in reversed(halves(list(suspects))):
                self._batches.appendleft({job: suspects[job] for job in half})
            return

        ((job, requests),) = suspects.items()
        self._accused.add(job)
        self._release_unaccused()
        is_found = self._narrow(job, requests, load, cause)
        if is_shared:
            self._owed_s = max(_MIN_OPEN_S, start_s)
            self._shared_deaths[job] += 1
            self._shared_poison_records[job] += is_found
            self._end_if_harmful(job)

    def _narrow(
        self, job: "ActiveJob", suspects: list[PendingRequest], load: int, cause: str
    ) -> bool:
        """Queues one job's suspects for their next trials. Returns whether it found the record."""
        blame = CERTAIN_BLAME if load == 1 else UNCERTAIN_BLAME
        trials = job.suspects.narrow(suspects, blame, cause)
        self._batches.extendleft({job: trial} for trial in reversed(trials))
        is_found = not trials
        if is_found:
            self._rule_out_load()
        job.suspects.note([] if is_found else suspects)
        return is_found

    def _end_if_harmful(self, job: "ActiveJob") -> None:
        deaths = self._shared_deaths[job]
        records = self._shared_poison_records[job]
        if records >= MAX_SHARED_POISON_RECORDS or (records and deaths >= MAX_SHARED_DEATHS):
            message = (
                f"This job's records have killed an engine that other jobs share {deaths} times, "
                "so it was ended.\nFinished records are saved. Run it on an engine of its own, "
                "where each such record is found and ends `failed`."
            )
            job.fail(PoisonRecordsError(message))

    def _start_trial(self, capacity: int) -> None:
        batch = self._batches.popleft()
        rest = {job: suspects[capacity:] for job, suspects in batch.items() if suspects[capacity:]}
        if rest:
            self._batches.appendleft(rest)
        for job, suspects in batch.items():
            job.suspects.start_trial(suspects[:capacity])
        self._trial = list(batch)

    def _end_trial(self) -> list["ActiveJob"]:
        """Returns the jobs that had a part in it."""
        jobs = self._trial
        self._trial = []
        self._is_trial_overdue = False
        return jobs

    def _release_unaccused(self) -> None:
        """Lets the jobs that nothing points to send their suspects as any other requests."""
        for batch in self._batches:
            for job in batch.keys() - self._accused:
                job.suspects.release(batch.pop(job))
                self._rule_out_load()
        self._batches = deque(filter(None, self._batches))

    def _rule_out_load(self) -> None:
        if self._search:
            self._search.may_be_load = False

    def _end_search(self, capacity: int) -> None:
        """Lowers the ceiling if every suspect has passed, since the load may be to blame."""
        search = self._search
        self._search = self._holding_since = None
        self._accused.clear()
        if search and search.may_be_load and search.smallest_fatal_load > 1:
            fatal_load = capacity if search.deaths == 1 else search.smallest_fatal_load
            self.ceiling.lower_to(int(fatal_load) // 2)


def _on_trial(batch: Batch) -> Batch:
    tried = {job: [one for one in requests if one.is_on_trial] for job, requests in batch.items()}
    return {job: requests for job, requests in tried.items() if requests}
