"""Spreads records over a program's processes, and finds a record that ends or freezes one."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchgen.programs.leaks import LeakWatch
from batchgen.programs.link import Link, ProcessExit
from batchgen.programs.process import TICK_S
from batchgen.records import ErrorCode, Result
from batchgen.replica.program_record import ProgramRecord
from batchgen.replica.tasks import OpenTask
from batchgen.spec.job import Job

# Each record takes three descriptors, and a process may have only 1,024.
_MAX_RECORDS = 200
# When a process ends, its suspects are spread over this many new ones, until each is alone.
_SUSPECT_PROCESSES = 8
_RECORDS_BETWEEN_LEAK_CHECKS = 8
# A process falls silent during a call that keeps Python's lock, such as a regular expression.
_QUIET_S = 1.0  # after this long it gets no new record
_FROZEN_S = 10.0  # after this long it is killed, unless it runs one record alone


@dataclass(eq=False)
class _Process:
    link: Link
    leaks: LeakWatch
    takes_more: bool
    records: dict[int, ProgramRecord] = field(default_factory=dict)  # by number
    is_shared: bool = False  # so its end cannot be blamed on one record
    is_interrupted: bool = False
    silent_s: float = 0
    ended_records: int = 0

    @property
    def has_room(self) -> bool:
        return self.takes_more and self.silent_s < _QUIET_S and len(self.records) < _MAX_RECORDS


class ProgramProcesses:
    def __init__(
        self,
        job: Job,
        output: int,
        group: asyncio.TaskGroup,
        finish: Callable[[ProgramRecord, Result], None],
    ) -> None:
        """What the processes print goes to the descriptor `output`."""
        self._job = job
        self._output = output
        self._group = group
        self._finish = finish
        self._processes: list[_Process] = []
        self._record_numbers = itertools.count()

    def start(self, record: ProgramRecord) -> None:
        for process in self._processes:
            if process.has_room:
                self._start_in(process, record)
                return
        self._start_in(self._new_process(takes_more=True), record)

    def drop(self, task: OpenTask) -> None:
        """Stops the task's records, and makes no rows for them."""
        for process in self._processes:
            for number, record in list(process.records.items()):
                if record.pending.task is task:
                    del process.records[number]
                    record.stop(ErrorCode.PROGRAM_ERROR, "")
                    process.takes_more = False  # the record's thread may never end

    def check(self) -> None:
        """Ends the processes that are frozen or no longer needed. Call this every `TICK_S`."""
        for process in self._processes:
            if not process.link.is_ready:
                continue
            process.silent_s += TICK_S
            is_needed = process.takes_more or bool(process.records)
            if process.link.has_ended or not is_needed:
                process.link.kill()
            elif not process.is_interrupted:
                self._check_silence(process)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().link.close()

    def _check_silence(self, process: _Process) -> None:
        has_lone_record = len(process.records) == 1 and not process.is_shared
        max_silent_s = min(_FROZEN_S, _QUIET_S + self._job.request.program_timeout_s)
        if has_lone_record and process.silent_s > _QUIET_S:
            # It holds up no other record, so it gets its full time. No ticks come to count that.
            (record,) = process.records.values()
            record.count_time(TICK_S)
            if record.stop_reason:
                self._interrupt(process)
        elif process.silent_s > max_silent_s:
            self._interrupt(process)

    def _interrupt(self, process: _Process) -> None:
        process.takes_more = False
        process.is_interrupted = True
        self._group.create_task(process.link.interrupt())

    def _new_process(self, *, takes_more: bool) -> _Process:
        link = Link(self._job, self._output)
        process = _Process(link, LeakWatch(link.pid), takes_more)
        self._processes.append(process)
        self._group.create_task(self._listen(process))
        return process

    def _start_in(self, process: _Process, record: ProgramRecord) -> None:
        # A process that takes more records counts as shared even while it has only one, because a
        # record that has ended may have left a thread behind.
        if process.records or process.takes_more:
            process.is_shared = True
        number = next(self._record_numbers)
        process.records[number] = record
        record.start(process.link, number)

    async def _listen(self, process: _Process) -> None:
        """Runs as long as the process does. `programs/link.py` lists the messages."""
        async for name, *values in process.link.messages():
            process.silent_s = 0
            if name == "tick":
                for record in list(process.records.values()):
                    record.count_time(TICK_S)
            elif name != "ready":
                number, *details = values
                if number in process.records:
                    self._handle_record_message(process, number, name, details)
        self._processes.remove(process)
        process_exit = process.link.read_exit()
        process.link.close()
        self._after_exit(process, process_exit)

    def _handle_record_message(
        self, process: _Process, number: int, name: str, details: list[Any]
    ) -> None:
        record = process.records[number]
        match name:
            case "request":
                record.on_request(*details)
            case "cancel":
                record.on_cancel(*details)
            case "ran":
                record.on_ran(*details)
            case "replayed":
                record.on_replayed(*details)
            case "done" | "failed" | "stopped":
                del process.records[number]
                if name == "stopped":
                    process.takes_more = False  # the record's thread may never end
                _retire_if_leaking(process)
                self._finish(record, _final_row(record, name, details))

    def _after_exit(self, process: _Process, process_exit: ProcessExit) -> None:
        """Fails the records that are to blame, and starts the others again."""
        location = process_exit.location
        suspects = []
        for record in list(process.records.values()):
            if reason := record.stop_reason:
                self._finish(record, record.error_row(reason.code, f"{location}: {reason.message}"))
            elif not process.is_shared:
                message = f"{location}: The program ended its process ({process_exit.cause})."
                self._finish(record, record.error_row(ErrorCode.PROGRAM_ERROR, message))
            elif record.awaits_model and not record.has_lost_process:
                # It was only waiting for a reply, so it is trusted, but just once.
                record.has_lost_process = True
                self.start(record)
            else:
                suspects.append(record)
        self._start_apart(suspects)

    def _start_apart(self, suspects: list[ProgramRecord]) -> None:
        """Deals the suspects out, like cards, to new processes that take no other records."""
        count = min(_SUSPECT_PROCESSES, len(suspects))
        for first in range(count):
            process = self._new_process(takes_more=False)
            for record in suspects[first::count]:
                self._start_in(process, record)


def _retire_if_leaking(process: _Process) -> None:
    """Call this when a record ends. A retired process finishes its records, and is then ended."""
    is_due = process.ended_records % _RECORDS_BETWEEN_LEAK_CHECKS == 0
    process.ended_records += 1
    if is_due and process.takes_more and process.leaks.has_leaked():
        process.takes_more = False


def _final_row(record: ProgramRecord, name: str, details: list[Any]) -> Result:
    """Takes `done`, `failed` or `stopped`. A record that was told to stop always fails."""
    if reason := record.stop_reason:
        if name == "stopped":
            (location,) = details
            return record.error_row(reason.code, f"{location}: {reason.message}")
        return record.error_row(reason.code, reason.message)
    if name == "done":
        (text,) = details
        return record.row(text)
    code, message = details
    if code not in list(ErrorCode):  # a program may raise a RequestError with any code
        code = ErrorCode.PROGRAM_ERROR
    return record.error_row(ErrorCode(code), message)
