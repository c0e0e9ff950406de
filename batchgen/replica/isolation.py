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

# Other jobs are held this long for a trial. For up to half of that time, the trial waits for their
# requests to end.
MAX_HOLD_S = 2.0
# Then they have the engine for this long, or for as long as it takes to start if that is longer.
_MIN_OPEN_S = 4.0
# On a shared engine, a job is ended at this many poison records. Once it has one, it is also
# ended at this many deaths.
MAX_SHARED_POISON_RECORDS = 3
MAX_SHARED_DEATHS = 12

Batch = dict["ActiveJob", list[PendingRequest]]


@dataclass
class _Search:
    smallest_fatal_load: float = math.inf  # the fewest requests that were in flight at a death
    deaths: int = 0
    may_be_load: bool = True  # no poison record has been found, and no suspect has left untried


class Isolation:
    def __init__(self) -> None:
        self.ceiling = Ceiling()
        self._batches: deque[Batch] = deque()  # the trials to come
        self._trial_jobs: list[ActiveJob] = []  # those with requests in the running trial
        self._search: _Search | None = None
        # At some death, all the suspects were one job's. Such a job sends nothing but trials.
        self._accused: set[ActiveJob] = set()

        # These divide the engine's time between the trials and the other jobs.
        self._holding_since: float | None = None
        self._is_trial_overdue = False  # it has outlasted `MAX_HOLD_S`, so the others run beside it
        self._owed_s = 0.0  # to the other jobs, once the engine is back
        self._open_until = 0.0  # no trial holds them until then

        self._shared_deaths: Counter[ActiveJob] = Counter()
        self._shared_poison_records: Counter[ActiveJob] = Counter()

    def suspects_of(self, job: "ActiveJob") -> list[PendingRequest]:
        suspects: list[PendingRequest] = []
        for batch in self._batches:
            suspects += batch.get(job, ())
        return suspects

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
        self._drop_empty_batches()

    def forget_job(self, job: "ActiveJob") -> None:
        self.forget(job, set(self.suspects_of(job)))
        if job in self._trial_jobs:
            self._trial_jobs.remove(job)
            if not self._trial_jobs:
                self._is_trial_overdue = False
            self._rule_out_load()
        self._accused.discard(job)
        del self._shared_deaths[job]
        del self._shared_poison_records[job]

    def admit(self, jobs: Sequence["ActiveJob"], capacity: int) -> Sequence["ActiveJob"]:
        """Starts the next trial if it is due. Returns the jobs that may send other requests."""
        if self._trial_jobs and not any(job.queue.is_on_trial for job in self._trial_jobs):
            for job in self._end_trial():  # the engine has survived it
                job.suspects.note([])
        if not (self._batches or self._trial_jobs):
            self._end_search(capacity)
            return jobs

        in_search = {job for job in jobs if job in self._trial_jobs or self.has_suspects(job)}
        self._accused &= in_search
        others = [job for job in jobs if job not in self._accused]
        now = time.monotonic()
        if self._owed_s or self._is_trial_overdue:
            self._open_until = now + max(self._owed_s, _MIN_OPEN_S)
            self._owed_s = 0
        if now < self._open_until and any(job.queue.in_flight or job.queue.ready for job in others):
            self._holding_since = None
            return others

        held_s = self._hold(jobs, now)
        is_engine_idle = not any(job.queue.in_flight for job in jobs)
        if not self._trial_jobs and (is_engine_idle or held_s > MAX_HOLD_S / 2):
            self._start_trial(capacity)
        if held_s <= MAX_HOLD_S:
            return []
        self._is_trial_overdue = True
        self._release_unaccused()
        return others

    def after_death(
        self, jobs: Sequence["ActiveJob"], in_flight: Batch, cause: str, start_s: float
    ) -> None:
        """Takes the requests that were in flight, and how long the engine takes to start."""
        working_jobs = [job for job in jobs if job in in_flight or job.has_work]
        self._interrupt_trial()
        self._holding_since = None
        self._open_until = 0
        suspects = _keep_suspects(in_flight)
        if not suspects:
            return

        load = sum(len(requests) for requests in in_flight.values())
        if self._search is None:
            self._search = _Search()
        self._search.deaths += 1
        self._search.smallest_fatal_load = min(self._search.smallest_fatal_load, load)

        # The search first halves the jobs, and then the requests of the one job that is left.
        if len(suspects) > 1:
            for half in reversed(halves(list(suspects))):
                self._batches.appendleft({job: suspects[job] for job in half})
            return
        (job,) = suspects
        self._accused.add(job)
        self._release_unaccused()
        has_found_record = self._narrow(job, suspects[job], load, cause)

        is_shared = len(working_jobs) > 1
        if is_shared:
            self._owed_s = max(_MIN_OPEN_S, start_s)
            self._shared_deaths[job] += 1
            if has_found_record:
                self._shared_poison_records[job] += 1
            self._end_if_harmful(job)

    def _hold(self, jobs: Sequence["ActiveJob"], now: float) -> float:
        """Begins or goes on holding the jobs. Returns for how long others have had to wait."""
        if self._holding_since is None:
            self._holding_since = now
        working_jobs = [job for job in jobs if job.has_work]
        return now - self._holding_since if len(working_jobs) > 1 else 0

    def _narrow(
        self, job: "ActiveJob", suspects: list[PendingRequest], load: int, cause: str
    ) -> bool:
        """Queues one job's suspects for their next trials. Returns whether it found the record."""
        blame = CERTAIN_BLAME if load == 1 else UNCERTAIN_BLAME
        trials = job.suspects.narrow(suspects, blame, cause)
        if not trials:
            self._rule_out_load()
            job.suspects.note([])
            return True
        for trial in reversed(trials):
            self._batches.appendleft({job: trial})
        job.suspects.note(suspects)
        return False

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
        """Starts the next batch. What does not fit in the engine becomes the batch after it."""
        batch = self._batches.popleft()
        overflow = {}
        for job, suspects in batch.items():
            job.suspects.start_trial(suspects[:capacity])
            if len(suspects) > capacity:
                overflow[job] = suspects[capacity:]
        if overflow:
            self._batches.appendleft(overflow)
        self._trial_jobs = list(batch)

    def _end_trial(self) -> list["ActiveJob"]:
        """Returns the jobs that had requests in it."""
        jobs = self._trial_jobs
        self._trial_jobs = []
        self._is_trial_overdue = False
        return jobs

    def _interrupt_trial(self) -> None:
        """Ends the running trial, if there is one. Its unsent requests become the next batch."""
        unsent = {}
        for job in self._end_trial():
            if job.queue.trial:
                unsent[job] = job.suspects.withdraw_trial()
        if unsent:
            self._batches.appendleft(unsent)

    def _release_unaccused(self) -> None:
        """Lets the jobs that nothing points to send their suspects as any other requests."""
        for batch in self._batches:
            for job in batch.keys() - self._accused:
                job.suspects.release(batch.pop(job))
                self._rule_out_load()
        self._drop_empty_batches()

    def _drop_empty_batches(self) -> None:
        self._batches = deque(batch for batch in self._batches if batch)

    def _rule_out_load(self) -> None:
        if self._search:
            self._search.may_be_load = False

    def _end_search(self, capacity: int) -> None:
        """Lowers the ceiling if every suspect has passed, since the load may be to blame."""
        search = self._search
        self._search = None
        self._holding_since = None
        self._accused.clear()
        if search and search.may_be_load and search.smallest_fatal_load > 1:
            fatal_load = capacity if search.deaths == 1 else search.smallest_fatal_load
            self.ceiling.lower_to(int(fatal_load) // 2)


def _keep_suspects(in_flight: Batch) -> Batch:
    """Returns the suspects of a death, and has all other requests sent again as ordinary ones.

    If a trial was in flight, it is taken to be the cause. Otherwise every request is a suspect.
    """
    on_trial = {}
    for job, requests in in_flight.items():
        if tried := [pending for pending in requests if pending.is_on_trial]:
            on_trial[job] = tried
    if not on_trial:
        return in_flight
    for job, requests in in_flight.items():
        job.suspects.release([pending for pending in requests if not pending.is_on_trial])
    return on_trial
