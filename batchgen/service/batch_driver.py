"""Leads each batch from its creation to its end. Any step may be killed, and is then done again."""

import copy
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from batchgen.errors import (
    BatchgenError,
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
from batchgen.service.documents import Batch, Counts, Ending, Problem, Refusal, Status
from batchgen.service.engines import Engines
from batchgen.service.metrics import TeamMetrics
from batchgen.service.models import Models
from batchgen.service.results import open_input, write_results
from batchgen.service.store import Store
from batchgen.service.validation import Verdict, validate
from batchgen.service.webhooks import Webhooks

FIRST_PAUSE_S = 5.0
_MAX_PAUSE_S = 300.0
_MAX_PAUSE_FOR_ROOM_S = 20.0
# A batch fails after this many runs in a row that answer nothing.
MAX_FAILED_RUNS = 6
_LARGE_BYTES = 16 << 20
_UNRUN: dict[Ending, Problem] = {
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this request ran."),
    "expired": Problem("batch_expired", "The batch expired before this request ran."),
}
_NOT_RUN = Problem("server_error", "The model could not run the batch. The service's log says why.")
_KILLS_ENGINE = Problem("engine_crash", "Several requests of the batch have crashed the engine.")

log = logging.getLogger(__name__)


class _Interrupted(BatchgenError):
    """The service has stopped the run."""


@dataclass
class _Progress:
    is_busy: bool = False  # a thread is working on the batch
    run: queueing.Entry | None = None  # while its job runs
    must_yield: bool = False
    is_answered: bool = False  # every request has its row
    failure: Problem | None = None
    tries: int = 0
    failed_runs: int = 0
    not_before: float = 0
    counts: Counts | None = None  # of answers that may not be in the journal yet
    counted_at: float = 0

    def note_failure(self, error: Exception) -> None:
        """Sets when to try again. A batch that only lacks room waits for it until it expires."""
        lacks_room = isinstance(error, NoSpaceError)
        max_pause_s = _MAX_PAUSE_FOR_ROOM_S if lacks_room else _MAX_PAUSE_S
        self.not_before = time.time() + min(max_pause_s, FIRST_PAUSE_S * 2 ** min(self.tries, 10))
        self.tries += 1
        if self.run and not lacks_room:
            self.failed_runs += 1
            if self.failed_runs >= MAX_FAILED_RUNS:
                self.failure = _NOT_RUN
                self.not_before = 0


class BatchDriver:
    def __init__(
        self, store: Store, models: Models, engines: Engines, webhooks: Webhooks, teams: set[str]
    ) -> None:
        self._store, self._models, self._engines, self._webhooks = store, models, engines, webhooks
        self.metrics = {team: TeamMetrics(team) for team in teams}
        self.changed = threading.Event()  # set when `advance` has something to do
        self._progress: dict[str, _Progress] = {}
        self._turns = queueing.ModelTurns(engines.fit_together)
        # A large file holds up no small one, and a slow webhook no file.
        self._small, self._large, self._closing = (ThreadPoolExecutor(n) for n in (4, 2, 8))
        self._is_stopping = False

    def cancel(self, team: str, id_: str) -> Batch | None:
        with self._store.lock:
            if (batch := self._store.batch(team, id_)) is None:
                return None
            if batch.status in ("validating", "in_progress"):
                batch = self._change(id_, "cancelling")
                self._progress.get(id_, _Progress()).not_before = 0
            elif batch.status not in ("cancelling", "cancelled"):
                raise Refusal(409, f"A batch that is {batch.status} cannot be cancelled.")
        self.changed.set()
        return batch

    def advance(self) -> None:
        """Starts whatever is due. Call it from one thread, on `changed` and every second or so."""
        self.changed.clear()
        now, waiting = time.time(), []
        for id_ in self._progress.keys() - set(self._store.open):
            del self._progress[id_]
        for id_ in list(self._store.open):
            progress = self._progress.setdefault(id_, _Progress())
            if progress.is_busy or not (batch := self._store.open.get(id_)):
                continue
            threads = self._large if (batch.input_bytes or 0) > _LARGE_BYTES else self._small
            is_due = now >= progress.not_before
            if batch.has_ended:
                self._begin(self._close, id_, self._closing, is_due)
            elif self._ending_of(batch, progress):
                self._begin(self._end, id_, threads, is_due)
            elif batch.status == "validating":
                self._begin(self._validate, id_, threads, is_due)
            elif (job := self._models.by_name.get(batch.model or "")) is None:
                progress.failure = Problem("model_not_found", "The model is no longer served.")
            elif is_due:
                waiting.append(queueing.Entry(id_, batch.team, job.model.name, batch.total))
        self._start_runs(waiting, now)
        with suppress(StorageError):  # it is tried again at the next call
            self._store.reserve.tend_spare(has_runs=any(one.run for one in self._progress.values()))

    def stop(self, patience_s: float) -> None:
        """Has the runs save their answers."""
        self._is_stopping, deadline = True, time.monotonic() + patience_s
        for threads in (self._small, self._large, self._closing):
            threads.shutdown(wait=False, cancel_futures=True)
        while any(one.run for one in self._progress.values()) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _start_runs(self, waiting: list[queueing.Entry], now: float) -> None:
        running = [entry for one in self._progress.values() if (entry := one.run)]
        on = self._turns.models_on((one.model for one in sorted(running + waiting)), now)
        for entry in running:
            self._progress[entry.id].must_yield = entry.model not in on
        for entry in queueing.to_start((one for one in waiting if one.model in on), running):
            self._progress[entry.id].run, self._progress[entry.id].must_yield = entry, False
            self._begin(self._run, entry.id, None, True)

    def _begin(
        self, step: Callable[[Batch], None], id_: str, on: ThreadPoolExecutor | None, is_due: bool
    ) -> None:
        progress = self._progress[id_]

        def take_step() -> None:
            try:
                step(self._store.open[id_])
            except Exception as error:
                log.warning("%s will be tried again. %s", id_, Failure.of(error).message)
                progress.note_failure(error)
            finally:
                progress.run, progress.is_busy = None, False
                self.changed.set()

        if is_due:
            progress.is_busy = True
            if on:
                on.submit(take_step)
            else:
                threading.Thread(target=take_step, daemon=True).start()

    def _ending_of(self, batch: Batch, progress: _Progress) -> Ending | None:
        if batch.status == "cancelling":
            return "cancelled"
        if progress.failure:
            return "failed"
        if progress.is_answered or batch.status == "finalizing":
            return "completed"
        return "expired" if time.time() >= batch.expires_at else None

    def _validate(self, batch: Batch) -> None:
        absent = Problem("invalid_request", "There is no such input file.", "file_id")
        verdict = Verdict(0, None, [absent])
        if batch.input_bytes is not None:
            file, known = open_input(self._store, batch), self._models.by_name
            verdict = validate(file, batch.endpoint, known, lambda: not self._is_stopping)
        with self._store.lock:
            status = self._store.open[batch.id].status
            if self._is_stopping:
                return
            if verdict.problems:
                status = "cancelled" if status == "cancelling" else "failed"
                self._change(batch.id, status, problems=verdict.problems, model=verdict.model)
            else:
                status = status if status == "cancelling" else "in_progress"
                self._change(batch.id, status, total=verdict.requests, model=verdict.model)

    def _run(self, batch: Batch) -> None:
        progress = self._progress[batch.id]
        progress.counts = None  # the run that counted them may not have saved their answers

        def see(summary: Summary) -> None:
            if summary.state == "running":
                self._count(batch.id, summary)
                ending = self._ending_of(self._store.open[batch.id], progress)
                if ending or progress.must_yield or self._is_stopping:
                    raise _Interrupted("The service stopped this run.")
                self._store.reserve.require_room_to_run()

        try:
            job = self._models.job_of(batch, self._store.content_url(batch.input_file_id))
            output = self._store.job_output(batch.id)
            self._store.reserve.require_room_to_start(output, batch.input_bytes or 0)
            runner = self._engines.runner(job.model.name, batch.input_bytes or 0)
            run_job(job, RunOptions(), output, runner, see)
            progress.is_answered = True
        except _Interrupted:
            pass
        except LimitError as error:
            progress.failure = Problem("limit_reached", str(error).partition("\n")[0])
        except PoisonRecordsError:
            progress.failure = _KILLS_ENGINE
        except UsageError as error:
            log.warning("%s cannot run. %s", batch.id, error)
            progress.failure = _NOT_RUN

    def _count(self, id_: str, summary: Summary) -> None:
        """Shows counts once their answers can be read, and stores them, so that they never fall."""
        progress = self._progress[id_]
        now = time.monotonic()
        if progress.counts:
            if now - progress.counted_at <= publisher.JOURNAL_INTERVAL_S * 1.25:
                return
            with self._store.lock:
                self._change(id_, self._store.open[id_].status, counts=progress.counts)
            progress.counts = None
            progress.tries = 0
            progress.failed_runs = 0
        records = summary.records
        tokens = summary.tokens
        failed = records.invalid + records.failed
        counts = Counts(records.ok, failed, tokens.prompt, tokens.cached, tokens.completion)
        if counts.is_ahead_of(self._store.open[id_].counts):
            progress.counts = counts
            progress.counted_at = now

    def _end(self, batch: Batch) -> None:
        if not batch.total:  # its requests must be known, to be reported as never run
            self._validate(batch)
            return
        progress = self._progress[batch.id]
        with self._store.lock:
            ending = self._ending_of(batch := self._store.open[batch.id], progress)
            if ending == "completed":
                batch = self._change(batch.id, "finalizing")
        assert ending
        why = _UNRUN.get(ending) or progress.failure or _NOT_RUN
        counts = write_results(self._store, batch, why)
        with self._store.lock:
            if self._store.open[batch.id].status == "cancelling" and ending != "cancelled":
                return  # it was cancelled meanwhile, and has been told so
            self._change(batch.id, ending, counts=counts, problems=[why] * (ending == "failed"))

    def _close(self, batch: Batch) -> None:
        self._store.tidy(batch)
        self._webhooks.announce(batch)
        self._store.close(batch)

    def _change(self, id_: str, status: Status, **fields: Any) -> Batch:
        batch = copy.deepcopy(self._store.open[id_])
        batch.reach(status)
        for name, value in fields.items():
            setattr(batch, name, value)
        self._store.save(batch)
        if batch.has_ended:
            log.info("%s of %s: %s", id_, batch.team, status)
            if batch.team in self.metrics:
                self.metrics[batch.team].ended(batch)
        return batch
