"""Leads each batch through its phases: validate, run, end and close.

The service may be killed in any phase. After a restart, that phase is done again.
"""

import copy
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchgen.errors import (
    Failure,
    LimitError,
    NoSpaceError,
    PoisonRecordsError,
    StorageError,
    UsageError,
)
from batchgen.replica import publisher
from batchgen.results.summary import Summary
from batchgen.run.run import RunOptions, run_job
from batchgen.service import queueing
from batchgen.service.costs import cost_of
from batchgen.service.documents import (
    NOT_RUN_BY_ENDING,
    Batch,
    Counts,
    Ending,
    Problem,
    Refusal,
    Status,
)
from batchgen.service.engine_states import EngineStates, RunStopped, RunWatch
from batchgen.service.engines import Engines
from batchgen.service.models import Models
from batchgen.service.results import open_input, write_results
from batchgen.service.store import Store
from batchgen.service.totals import Totals
from batchgen.service.validation import ValidationResult, validate
from batchgen.service.webhooks import Webhooks

FIRST_PAUSE_S = 5.0
_MAX_PAUSE_S = 300.0
_MAX_PAUSE_FOR_ROOM_S = 20.0
_MAX_DOUBLINGS = 10
# A batch fails after this many runs in a row that answer nothing.
MAX_FAILED_RUNS = 6
_LARGE_BYTES = 16 << 20
_STOP_POLL_S = 0.02
# An answer that has been counted is in the journal after this many of the journal's intervals.
_INTERVALS_UNTIL_SAVED = 1.25
_SERVER_ERROR = Problem(
    "server_error", "The model could not run the batch. The service's log says why."
)
_ENGINE_CRASH = Problem("engine_crash", "Several requests of the batch have crashed the engine.")
# What a batch may wait for. The cause of an engine's trouble is for the log alone.
_ENGINE_DOWN = Problem(
    "engine_down",
    "The model's engine is down or does not answer. The answers so far are kept, and the service "
    "is trying again. If this lasts, tell its operator.",
)
_ENGINE_STARTING = Problem("engine_starting", "The model's engine is starting.")
_DISK_FULL = Problem("disk_full", "The service's disk is too full. Delete files to make room.")
_QUEUED = Problem("queued", "The batch is in the model's queue.")

_Phase = Callable[[Batch], None]

log = logging.getLogger(__name__)


@dataclass
class _Progress:
    """Holds what is known of an open batch only in memory."""

    is_busy: bool = False  # a thread is working on the batch
    run: queueing.Entry | None = None  # while its job runs
    must_yield: bool = False  # another model is to have the GPUs
    is_answered: bool = False  # every request has its row
    failure: Problem | None = None
    lacks_room: bool = False  # at its latest try
    tries: int = 0  # of any phase, that have failed in a row
    failed_runs: int = 0
    not_before: float = 0  # the time of the next try
    counts: Counts | None = None  # of answers that may not be in the journal yet
    counted_at: float = 0

    def note_failure(self, error: Exception) -> None:
        """Sets when to try again. A batch that only lacks room waits for it until it expires."""
        self.lacks_room = isinstance(error, NoSpaceError)
        max_pause_s = _MAX_PAUSE_FOR_ROOM_S if self.lacks_room else _MAX_PAUSE_S
        pause_s = FIRST_PAUSE_S * 2 ** min(self.tries, _MAX_DOUBLINGS)
        self.not_before = time.time() + min(pause_s, max_pause_s)
        self.tries += 1
        if self.run and not self.lacks_room:
            self.failed_runs += 1
            if self.failed_runs >= MAX_FAILED_RUNS:
                self.failure = _SERVER_ERROR
                self.not_before = 0


class BatchDriver:
    def __init__(self, store: Store, models: Models, engines: Engines, webhooks: Webhooks) -> None:
        self._store = store
        self._models = models
        self._engines = engines
        self._webhooks = webhooks
        self.totals = Totals(store)
        self.engine_states = EngineStates(engines.is_loaded)
        self.changed = threading.Event()  # set when `advance` has something to do
        self._progress: dict[str, _Progress] = {}
        self._rotation = queueing.ModelRotation(engines.fit_together)
        # A large file holds up no small one, and a slow webhook no file.
        self._small_file_threads = ThreadPoolExecutor(4)
        self._large_file_threads = ThreadPoolExecutor(2)
        self._closing_threads = ThreadPoolExecutor(8)
        self._is_stopping = False

    def cancel(self, team: str, id_: str) -> Batch | None:
        """Returns None if the team has no such batch."""
        with self._store.lock:
            batch = self._store.batch(team, id_)
            if batch is None:
                return None
            if batch.status in ("validating", "in_progress"):
                batch = self._update(id_, "cancelling")
                if progress := self._progress.get(id_):
                    progress.not_before = 0
            elif batch.status not in ("cancelling", "cancelled"):
                raise Refusal(409, f"A batch that is {batch.status} cannot be cancelled.")
        self.changed.set()
        return batch

    def waiting_for(self, batch: Batch) -> Problem | None:
        """Says why a batch that is in progress gets no answers now."""
        job = self._models.by_name.get(batch.model or "")
        progress = self._progress.get(batch.id) or _Progress()
        if job is None or batch.status != "in_progress" or self._ending_of(batch, progress):
            return None
        engine_state = self.engine_states.state_of(job.model.name)
        if progress.lacks_room:
            return _DISK_FULL
        if engine_state == "down":
            return _ENGINE_DOWN
        if not progress.run:
            return _QUEUED
        if engine_state == "starting":
            return _ENGINE_STARTING
        return None

    def advance(self) -> None:
        """Starts whatever is due. Call it from one thread, on `changed` and every second or so."""
        self.changed.clear()
        now = time.time()
        waiting = []
        for id_ in self._progress.keys() - set(self._store.open):
            del self._progress[id_]
        for id_ in list(self._store.open):
            progress = self._progress.setdefault(id_, _Progress())
            if progress.is_busy:
                continue
            batch = self._store.open.get(id_)
            if batch is None:  # it has just been closed
                continue
            is_due = now >= progress.not_before
            if phase := self._next_phase(batch, progress):
                if is_due:
                    self._begin(phase, id_, self._threads_for(batch))
                continue
            job = self._models.by_name.get(batch.model or "")
            if job is None:
                progress.failure = Problem("model_not_found", "The model is no longer served.")
            elif is_due:
                waiting.append(queueing.Entry(id_, batch.team, job.model.name, batch.total))
        self._start_runs(waiting, now)
        with suppress(StorageError):  # it is tried again at the next call
            self._store.reserve.update_spare(has_runs=bool(self._running()))

    def stop(self, timeout_s: float) -> None:
        """Has the runs save their answers."""
        self._is_stopping = True
        deadline = time.monotonic() + timeout_s
        for threads in (self._small_file_threads, self._large_file_threads, self._closing_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        while self._running() and time.monotonic() < deadline:
            time.sleep(_STOP_POLL_S)

    def _next_phase(self, batch: Batch, progress: _Progress) -> _Phase | None:
        """Returns None for a batch that is ready to run, which must queue for that."""
        if batch.has_ended:
            return self._close
        if self._ending_of(batch, progress):
            return self._end
        if batch.status == "validating":
            return self._validate
        return None

    def _threads_for(self, batch: Batch) -> ThreadPoolExecutor:
        if batch.has_ended:
            return self._closing_threads
        if (batch.input_bytes or 0) > _LARGE_BYTES:
            return self._large_file_threads
        return self._small_file_threads

    def _running(self) -> list[queueing.Entry]:
        # Each `run` is read once, because its thread may clear it at any moment.
        runs = [progress.run for progress in self._progress.values()]
        return [run for run in runs if run]

    def _start_runs(self, waiting: list[queueing.Entry], now: float) -> None:
        running = self._running()
        wanted_models = [entry.model for entry in sorted(running + waiting)]
        active_models = self._rotation.active_models(wanted_models, now)
        for entry in running:
            self._progress[entry.id].must_yield = entry.model not in active_models
        startable = [entry for entry in waiting if entry.model in active_models]
        for entry in queueing.to_start(startable, running):
            progress = self._progress[entry.id]
            progress.run = entry
            progress.must_yield = False
            self._begin(self._run, entry.id, threads=None)

    def _begin(self, phase: _Phase, id_: str, threads: ThreadPoolExecutor | None) -> None:
        """Runs the phase on one of the `threads`, or else on a thread of its own."""
        progress = self._progress[id_]

        def run_phase() -> None:
            try:
                phase(self._store.open[id_])
            except Exception as error:
                log.warning("%s will be tried again. %s", id_, Failure.of(error).message)
                progress.note_failure(error)
            finally:
                progress.run = None
                progress.is_busy = False
                self.changed.set()

        progress.is_busy = True
        if threads:
            threads.submit(run_phase)
        else:
            threading.Thread(target=run_phase, daemon=True).start()

    def _ending_of(self, batch: Batch, progress: _Progress) -> Ending | None:
        """Returns the status with which the batch must now end, or None if it goes on."""
        if batch.status == "cancelling":
            return "cancelled"
        if progress.failure:
            return "failed"
        if progress.is_answered or batch.status == "finalizing":
            return "completed"
        if time.time() >= batch.expires_at:
            return "expired"
        return None

    def _validate(self, batch: Batch) -> None:
        if batch.input_bytes is None:
            no_file = Problem("invalid_request", "There is no such input file.", "file_id")
            result = ValidationResult(requests=0, model=None, problems=[no_file])
        else:
            file = open_input(self._store, batch)
            result = validate(
                file, batch.endpoint, self._models.by_name, is_wanted=lambda: not self._is_stopping
            )
        with self._store.lock:
            if self._is_stopping:  # so the validation may have been cut short
                return
            is_cancelling = self._store.open[batch.id].status == "cancelling"
            status: Status
            if result.problems:
                status = "cancelled" if is_cancelling else "failed"
                self._update(batch.id, status, problems=result.problems, model=result.model)
            else:
                status = "cancelling" if is_cancelling else "in_progress"
                self._update(batch.id, status, total=result.requests, model=result.model)

    def _run(self, batch: Batch) -> None:
        progress = self._progress[batch.id]
        progress.counts = None  # the run that counted them may not have saved their answers
        input_bytes = batch.input_bytes or 0
        try:
            job = self._models.job_of(batch, self._store.content_url(batch.input_file_id))
            output = self._store.job_output(batch.id)
            self._store.reserve.require_room_to_start(output, input_bytes)
            progress.lacks_room = False
            runner = self._engines.runner(job.model.name, input_bytes)
            is_server = bool(job.engine.base_url)
            with self.engine_states.watching(job.model.name, is_server=is_server) as watch:
                run_job(job, RunOptions(), output, runner, partial(self._follow, batch.id, watch))
            progress.is_answered = True
        except RunStopped:
            pass
        except LimitError as error:
            first_line = str(error).partition("\n")[0]  # the rest is advice for a command's user
            progress.failure = Problem("limit_reached", first_line)
        except PoisonRecordsError:
            progress.failure = _ENGINE_CRASH
        except UsageError as error:
            log.warning("%s cannot run. %s", batch.id, error)
            progress.failure = _SERVER_ERROR

    def _follow(self, id_: str, watch: RunWatch, summary: Summary) -> None:
        """Takes each summary of a run, and raises to stop that run."""
        if summary.state != "running":
            return
        progress = self._progress[id_]
        self.engine_states.see(watch, summary, time.monotonic())
        self._count(id_, summary)
        ending = self._ending_of(self._store.open[id_], progress)
        if ending or progress.must_yield or self._is_stopping:
            raise RunStopped("The service stopped this run.")
        self._store.reserve.require_room_to_run()

    def _count(self, id_: str, summary: Summary) -> None:
        """Shows counts once their answers can be read, and stores them, so that they never fall."""
        progress = self._progress[id_]
        now = time.monotonic()
        if progress.counts:
            if now - progress.counted_at <= publisher.JOURNAL_INTERVAL_S * _INTERVALS_UNTIL_SAVED:
                return
            with self._store.lock:
                self._update(id_, self._store.open[id_].status, counts=progress.counts)
            progress.counts = None
            progress.tries = 0
            progress.failed_runs = 0
        counts = Counts(
            completed=summary.records.ok,
            failed=summary.records.invalid + summary.records.failed,
            input_tokens=summary.tokens.prompt,
            cached_tokens=summary.tokens.cached,
            output_tokens=summary.tokens.completion,
        )
        if counts.is_ahead_of(self._store.open[id_].counts):
            progress.counts = counts
            progress.counted_at = now

    def _end(self, batch: Batch) -> None:
        """Writes the batch's two files, and then gives it its last status."""
        if not batch.total:  # its requests must be known, to be reported as never run
            self._validate(batch)
            return
        progress = self._progress[batch.id]
        with self._store.lock:
            batch = self._store.open[batch.id]
            ending = self._ending_of(batch, progress)
            if ending == "completed":
                batch = self._update(batch.id, "finalizing")
        assert ending
        cause = NOT_RUN_BY_ENDING.get(ending) or progress.failure or _SERVER_ERROR
        counts = write_results(self._store, batch, cause)
        job = self._models.by_name.get(batch.model or "")
        cost = cost_of(self._store.job_output(batch.id), job, counts)
        problems = []
        if ending == "failed":
            problems.append(cause)
        with self._store.lock:
            if self._store.open[batch.id].status == "cancelling" and ending != "cancelled":
                return  # a cancel has been accepted meanwhile, so it must end as cancelled
            self._update(batch.id, ending, counts=counts, cost=cost, problems=problems)

    def _close(self, batch: Batch) -> None:
        self._store.tidy(batch)
        self.totals.count(batch)
        self._webhooks.announce(batch)
        self._store.close(batch)

    def _update(self, id_: str, status: Status, **fields: Any) -> Batch:
        """Stores a copy of the batch with this status and these fields. Hold the store's lock."""
        batch = copy.deepcopy(self._store.open[id_])
        batch.reach(status)
        for name, value in fields.items():
            setattr(batch, name, value)
        self._store.save(batch)
        if batch.has_ended:
            log.info("%s of %s: %s", id_, batch.team, status)
        return batch
