"""Runs a job's program on a replica's records, and decides when the next record begins."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from batchgen.programs.process import TICK_S
from batchgen.programs.request_builder import RequestBuilder
from batchgen.records import ErrorCode, Result
from batchgen.replica.active_job import ActiveJob, Precaution
from batchgen.replica.host import EngineHost
from batchgen.replica.program_processes import ProgramProcesses
from batchgen.replica.program_record import ProgramRecord
from batchgen.replica.suspects import SUSPICIOUS_DEATHS, UNCERTAIN_BLAME, next_trials
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.secrets import redact
from batchgen.spec.job import Job

# A record is open from its start to its row. While some wait for their tools, more are opened: up
# to this many times the engine's capacity, and never more than `_MAX_OPEN`.
_MAX_OPEN_PER_CAPACITY = 8
_MAX_OPEN = 4000
_USABLE_CACHE_SHARE = 0.9
# The length of a conversation is a running mean. The first records to end are the short ones, so
# the first guess counts as several records.
_FIRST_GUESS_TOKENS = 2048
_FIRST_GUESS_RECORDS = 16
_REMEMBERED_RECORDS = 256
# Records that began together call their tools together. Such a lull is no reason to begin more.
_DEMAND_HALF_LIFE_S = 3
_MAX_PRINTED_BYTES = 1 << 20  # between two reports
_PIPE_READ_BYTES = 1 << 20


def records_to_begin(
    open_records: int, demand: int, capacity: int, fit_in_cache: float, recent_demand: float = 0
) -> int:
    """Returns how many more records to open now.

    `demand` is how many requests the open records have in flight, `capacity` is how many the engine
    takes, and `fit_in_cache` is how many whole conversations its prefix cache holds.
    """
    # With more open than that, a conversation would be gone from the cache by its next turn.
    to_fill_cache = fit_in_cache - open_records
    # But an idle engine costs more, so more begin while most of the open ones are in their tools.
    to_keep_busy = fit_in_cache / 2 - max(demand, recent_demand)
    wanted = max(to_fill_cache, to_keep_busy)
    if not demand:
        wanted = max(wanted, 1)
    max_open = min(_MAX_OPEN, _MAX_OPEN_PER_CAPACITY * capacity)
    allowed = min(capacity - demand, max_open - open_records)
    return int(max(0, min(wanted, allowed)))


class _Waiting(NamedTuple):
    pending: PendingRequest
    precaution: Precaution | None


class ProgramRunner:
    def __init__(
        self,
        job: Job,
        host: EngineHost,
        active: ActiveJob,
        finish: Callable[[PendingRequest, Result], None],
    ) -> None:
        self._job = job
        self._host = host
        self._active = active
        self._finish = finish
        self._waiting: deque[_Waiting] = deque()
        self._open: set[ProgramRecord] = set()
        self._processes: ProgramProcesses | None = None
        self._ended_records = 0
        self._mean_context_tokens = float(_FIRST_GUESS_TOKENS)  # of those that have ended
        self._recent_demand = 0.0
        self._printed = bytearray()
        self._printed_fd: int | None = None  # the pipe that the processes print to, while they run
        self._changed = asyncio.Event()
        self.wants_task = asyncio.Event()  # set while another task would be welcome
        self.wants_task.set()

    @property
    def has_open_records(self) -> bool:
        return bool(self._open)

    def add(self, task: OpenTask, deaths: int) -> None:
        """`deaths` counts the replicas that have died while they ran the task."""
        is_suspicious = deaths >= SUSPICIOUS_DEATHS
        suspect_positions = set(task.notes.suspects) if is_suspicious else set()
        self._add_suspects(
            [pending for pending in task.requests if pending.position in suspect_positions]
        )
        precaution: Precaution | None = "noted" if is_suspicious else None
        for pending in task.requests:
            if pending.position not in suspect_positions:
                self._waiting.append(_Waiting(pending, precaution))
        self.wants_task.clear()
        self._changed.set()

    def drop(self, task: OpenTask) -> None:
        """Gives up the records of a task that another replica has finished."""
        kept = [waiting for waiting in self._waiting if waiting.pending.task is not task]
        self._waiting = deque(kept)
        self._open = {record for record in self._open if record.pending.task is not task}
        if self._processes:
            self._processes.drop(task)

    def take_printed(self) -> str:
        """Returns what the program has printed since the last call."""
        self._read_printed()
        is_full = len(self._printed) >= _MAX_PRINTED_BYTES
        end = len(self._printed)
        if self._open and not is_full:  # an unfinished line is kept until its rest comes
            end = self._printed.rfind(b"\n") + 1
        text = redact(self._printed[:end].decode(errors="replace"))
        del self._printed[:end]
        if is_full:
            text += "\n(The program printed more than the log takes.)\n"
        return text

    async def run(self, pinned_job: Callable[[], Awaitable[Job]]) -> None:
        """Runs until it is cancelled. `pinned_job` gives the job with its model's commit."""
        job = await pinned_job()
        builder = await asyncio.to_thread(RequestBuilder, job)
        loop = asyncio.get_running_loop()
        read_fd, write_fd = os.pipe()
        self._printed_fd = read_fd
        os.set_blocking(read_fd, False)
        loop.add_reader(read_fd, self._read_printed)
        try:
            async with asyncio.TaskGroup() as group:
                self._processes = ProgramProcesses(job, write_fd, group, self._record_ended)
                group.create_task(self._keep_checking(self._processes))
                while True:
                    await self._changed.wait()
                    self._changed.clear()
                    self._begin_records(builder, self._processes)
        finally:
            if self._processes:
                self._processes.close()
            loop.remove_reader(read_fd)
            self._read_printed()
            os.close(read_fd)
            os.close(write_fd)
            self._printed_fd = None

    def _add_suspects(self, suspects: list[PendingRequest]) -> None:
        """Puts the records that were in flight when a replica died before all others."""
        trials = next_trials(suspects, UNCERTAIN_BLAME)
        if suspects and not trials:
            message = "The replica's process died each time it ran this record alone."
            self._finish(suspects[0], Result.error(ErrorCode.ENGINE_CRASH, message, attempts=1))
        # A program's requests come one by one, so they cannot be tried in halves.
        for trial in trials:
            for pending in trial:
                self._waiting.appendleft(_Waiting(pending, "alone"))

    async def _keep_checking(self, processes: ProgramProcesses) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            processes.check()
            self._recent_demand *= 0.5 ** (TICK_S / _DEMAND_HALF_LIFE_S)
            self._changed.set()

    def _begin_records(self, builder: RequestBuilder, processes: ProgramProcesses) -> None:
        capacity = self._active.max_in_flight
        fit_in_cache = self._conversations_in_cache()
        demand = sum(record.demand for record in self._open)
        self._recent_demand = max(self._recent_demand, demand)
        count = records_to_begin(
            len(self._open), demand, capacity, fit_in_cache, self._recent_demand
        )
        for _ in range(min(count, len(self._waiting))):
            pending, precaution = self._waiting.popleft()
            record = ProgramRecord(self._job, pending, builder, self._active, precaution)
            self._open.add(record)
            processes.start(record)

        # It asks for the next task when those that wait are under a quarter of what runs at once.
        running_at_once = min(capacity, fit_in_cache)
        if len(self._waiting) < max(1, running_at_once // 4):
            self.wants_task.set()
        else:
            self.wants_task.clear()

    def _conversations_in_cache(self) -> float:
        """Estimates how many whole conversations the engine's prefix cache can hold."""
        engine = self._host.engine
        cache_tokens = engine.cache_tokens() if engine else None
        if not cache_tokens:
            return _MAX_OPEN
        open_tokens = sum(record.context_tokens for record in self._open)
        mean_of_open = open_tokens / max(1, len(self._open))
        conversation_tokens = max(1, mean_of_open, self._mean_context_tokens)
        return _USABLE_CACHE_SHARE * cache_tokens / conversation_tokens

    def _record_ended(self, record: ProgramRecord, result: Result) -> None:
        self._open.discard(record)
        record.withdraw_requests()
        self._ended_records += 1
        weight = 1 / min(_REMEMBERED_RECORDS, self._ended_records + _FIRST_GUESS_RECORDS)
        self._mean_context_tokens += (record.context_tokens - self._mean_context_tokens) * weight
        self._finish(record.pending, result)
        self._changed.set()

    def _read_printed(self) -> None:
        """Empties the pipe, so that no process blocks on it, and keeps what there is room for."""
        if self._printed_fd is None:
            return
        with suppress(OSError):  # it is empty
            data = os.read(self._printed_fd, _PIPE_READ_BYTES)
            room = max(0, _MAX_PRINTED_BYTES - len(self._printed))
            self._printed += data[:room]
