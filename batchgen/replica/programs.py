"""Runs a job's program on a replica's records, and decides when the next record begins."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from batchgen.programs.calls import Calls
from batchgen.programs.process import TICK_S
from batchgen.records import ErrorCode, Result
from batchgen.replica.active_job import ActiveJob, Precaution
from batchgen.replica.host import EngineHost
from batchgen.replica.program_processes import ProgramProcesses
from batchgen.replica.program_record import ProgramRecord
from batchgen.replica.suspects import SUSPICIOUS_DEATHS, UNCERTAIN_BLAME, next_trials
from batchgen.replica.tasks import OpenTask, PendingRequest
from batchgen.secrets import redact
from batchgen.spec.job import Job

# While records wait for their tools, more begin: up to this many for each place in the engine.
_MAX_OPEN_PER_PLACE, _MAX_OPEN = 8, 4000
_CACHE_SHARE = 0.9
_FIRST_GUESS_TOKENS = 2048
# Records that began together call their tools together. Such a lull is no reason to begin more.
_DEMAND_HALF_LIFE_S = 3
_MAX_PRINTED_BYTES = 1 << 20  # between two reports


def records_to_begin(
    open_: int, demand: int, places: int, cached_at_once: float, recent_demand: float = 0
) -> int:
    """`demand` is the open records' requests, and the cache holds so many whole conversations.

    Beyond that, a conversation would be gone from the cache at its next turn. An idle engine costs
    more than that does, so records also begin while most of the open ones are busy elsewhere.
    """
    wanted = max(
        cached_at_once - open_, cached_at_once / 2 - max(demand, recent_demand), not demand
    )
    max_open = min(_MAX_OPEN, _MAX_OPEN_PER_PLACE * places)
    return int(max(0, min(wanted, places - demand, max_open - open_)))


class Programs:
    def __init__(
        self,
        job: Job,
        host: EngineHost,
        active: ActiveJob,
        finish: Callable[[PendingRequest, Result], None],
    ) -> None:
        self._job, self._host, self._active, self._finish = job, host, active, finish
        self._waiting: deque[tuple[PendingRequest, Precaution | None]] = deque()
        self._open: set[ProgramRecord] = set()
        self._processes: ProgramProcesses | None = None
        self._context_tokens, self._ended = float(_FIRST_GUESS_TOKENS), 0
        self._recent_demand = 0.0
        self._printed, self._pipe = bytearray(), -1
        self._changed = asyncio.Event()
        self.wants_task = asyncio.Event()  # set while another task would be welcome
        self.wants_task.set()

    @property
    def has_open_records(self) -> bool:
        return bool(self._open)

    def add(self, task: OpenTask, deaths: int) -> None:
        """After `deaths` of replicas, a request may be what kills them, as for any other job."""
        is_suspicious = deaths >= SUSPICIOUS_DEATHS
        marked = set(task.notes.suspects) if is_suspicious else set()
        suspects = [pending for pending in task.requests if pending.position in marked]
        trials = next_trials(suspects, UNCERTAIN_BLAME)
        if suspects and not trials:
            cause = "The replica's process died each time it ran this record alone."
            self._finish(suspects[0], Result.error(ErrorCode.ENGINE_CRASH, cause, 1))
        # A program's requests come one by one, so they cannot be tried in halves.
        for trial in trials:
            self._waiting.extendleft((pending, "alone") for pending in trial)
        for pending in task.requests:
            if pending.position not in marked:
                self._waiting.append((pending, "noted" if is_suspicious else None))
        self.wants_task.clear()
        self._changed.set()

    def drop(self, task: OpenTask) -> None:
        self._waiting = deque(one for one in self._waiting if one[0].task is not task)
        self._open = {record for record in self._open if record.pending.task is not task}
        if self._processes:
            self._processes.forget(lambda record: record.pending.task is task)

    def take_printed(self) -> str:
        """Returns the whole lines that the program has printed since the last call."""
        self._read_printed()
        end = self._printed.rfind(b"\n") + 1 if self._open else len(self._printed)
        is_full = len(self._printed) >= _MAX_PRINTED_BYTES
        text = self._printed[: None if is_full else end].decode(errors="replace")
        del self._printed[: None if is_full else end]
        return redact(text) + "\n(The program printed more than the log takes.)\n" * is_full

    async def run(self, pinned: Callable[[], Awaitable[Job]]) -> None:
        """Runs until it is cancelled. `pinned` gives the job with its model's commit."""
        job, loop = await pinned(), asyncio.get_running_loop()
        calls = await asyncio.to_thread(Calls, job)
        self._pipe, output = os.pipe()
        os.set_blocking(self._pipe, False)
        loop.add_reader(self._pipe, self._read_printed)
        try:
            async with asyncio.TaskGroup() as group:
                self._processes = ProgramProcesses(job, output, group, self._record_ended)
                group.create_task(self._keep_looking(self._processes))
                while True:
                    await self._changed.wait()
                    self._changed.clear()
                    self._begin_records(calls, self._processes)
        finally:
            if self._processes:
                self._processes.close()
            loop.remove_reader(self._pipe)
            self._read_printed()
            os.close(self._pipe)
            os.close(output)
            self._pipe = -1

    async def _keep_looking(self, processes: ProgramProcesses) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            processes.look()
            self._recent_demand *= 0.5 ** (TICK_S / _DEMAND_HALF_LIFE_S)
            self._changed.set()

    def _begin_records(self, calls: Calls, processes: ProgramProcesses) -> None:
        places = self._active.max_in_flight
        cache = self._host.engine and self._host.engine.cache_tokens()
        held = sum(record.context_tokens for record in self._open) / max(1, len(self._open))
        fitting = _CACHE_SHARE * cache / max(1, held, self._context_tokens) if cache else _MAX_OPEN
        demand = sum(record.demand for record in self._open)
        self._recent_demand = max(self._recent_demand, demand)
        count = records_to_begin(len(self._open), demand, places, fitting, self._recent_demand)
        for _ in range(min(count, len(self._waiting))):
            pending, precaution = self._waiting.popleft()
            self._open.add(
                record := ProgramRecord(self._job, pending, calls, self._active, precaution)
            )
            processes.start(record)
        if len(self._waiting) < max(1, min(places, fitting) // 4):
            self.wants_task.set()
        else:
            self.wants_task.clear()

    def _record_ended(self, record: ProgramRecord, result: Result) -> None:
        self._open.discard(record)
        record.withdraw()
        self._ended += 1
        # The first to end are the short ones, so the guess gives way only slowly.
        weight = max(1 / 256, 1 / (self._ended + 16))
        self._context_tokens += (record.context_tokens - self._context_tokens) * weight
        self._finish(record.pending, result)
        self._changed.set()

    def _read_printed(self) -> None:
        with suppress(OSError):
            data = os.read(self._pipe, 1 << 20)
            self._printed += data[: max(0, _MAX_PRINTED_BYTES - len(self._printed))]
