"""Spreads records over a program's processes, and finds one that ends or freezes its process."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchgen.programs.leaks import LeakWatch
from batchgen.programs.link import Link
from batchgen.programs.process import TICK_S
from batchgen.records import ErrorCode, Result
from batchgen.replica.program_record import ProgramRecord
from batchgen.spec.job import Job

# Each record takes three descriptors, and a process may have only 1,024.
_MAX_RECORDS = 200
# The suspects of a process's end are run again in so many processes, until one is alone.
_GROUPS = 8
_RECORDS_BETWEEN_LEAK_CHECKS = 8
# A process can fall silent in a call that keeps Python's lock, such as a regular expression.
_QUIET_S, FROZEN_S = 1.0, 10.0


@dataclass(eq=False)
class _Process:
    link: Link
    leaks: LeakWatch
    takes_more: bool
    records: dict[int, ProgramRecord] = field(default_factory=dict)
    has_had_several: bool = False
    silent_s: float = 0
    ended_records: int = 0


class ProgramProcesses:
    def __init__(
        self,
        job: Job,
        output: int,
        group: asyncio.TaskGroup,
        finish: Callable[[ProgramRecord, Result], None],
    ) -> None:
        self._job, self._output, self._group, self._finish = job, output, group, finish
        self._processes: list[_Process] = []
        self._numbers = itertools.count()

    def start(self, record: ProgramRecord) -> None:
        usable = (one for one in self._processes if one.takes_more and one.silent_s < _QUIET_S)
        process = next((one for one in usable if len(one.records) < _MAX_RECORDS), None)
        self._start_in(process or self._new(takes_more=True), record)

    def forget(self, unwanted: Callable[[ProgramRecord], bool]) -> None:
        for process in self._processes:
            for number in [n for n, record in process.records.items() if unwanted(record)]:
                process.records.pop(number).stop(ErrorCode.PROGRAM_ERROR, "")
                process.takes_more = False

    def look(self) -> None:
        """Call this every `TICK_S`."""
        for process in self._processes:
            process.silent_s += TICK_S * process.link.is_ready
            records = list(process.records.values())
            if process.link.has_ended or not (records or process.takes_more):
                if process.link.is_ready:
                    process.link.kill()
            elif process.silent_s > _QUIET_S and len(records) == 1 and not process.has_had_several:
                records[0].spend(TICK_S)
                if records[0].verdict:
                    self._interrupt(process)
            elif process.silent_s > min(FROZEN_S, _QUIET_S + self._job.request.program_timeout_s):
                self._interrupt(process)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().link.close()

    def _interrupt(self, process: _Process) -> None:
        process.takes_more, process.silent_s = False, float("-inf")
        self._group.create_task(process.link.interrupt())

    def _new(self, *, takes_more: bool) -> _Process:
        link = Link(self._job, self._output)
        process = _Process(link, LeakWatch(link.pid), takes_more)
        self._processes.append(process)
        self._group.create_task(self._listen(process))
        return process

    def _start_in(self, process: _Process, record: ProgramRecord) -> None:
        # One that has ended may have left a thread behind, so its successor is not alone either.
        process.has_had_several |= bool(process.records) or process.takes_more
        process.records[number := next(self._numbers)] = record
        record.start(process.link, number)

    async def _listen(self, process: _Process) -> None:
        async for name, *values in process.link.messages():
            process.silent_s = min(0, process.silent_s)
            if name == "tick":
                for one in list(process.records.values()):
                    one.spend(TICK_S)
            elif name != "ready" and (record := process.records.get(values[0])):
                if name in ("request", "cancel", "ran", "replayed"):
                    getattr(record, name)(*values[1:])
                else:
                    del process.records[values[0]]
                    process.takes_more &= name != "stopped"  # its thread may never end
                    self._retire_if_leaking(process)
                    self._finish(record, _row(record, name, values[1:]))
        self._processes.remove(process)
        place, how = process.link.ending()
        process.link.close()
        self._after_end(process, place, how)

    @staticmethod
    def _retire_if_leaking(process: _Process) -> None:
        """It finishes the records that it has, and is then ended."""
        is_due = process.ended_records % _RECORDS_BETWEEN_LEAK_CHECKS == 0
        process.ended_records += 1
        if is_due and process.takes_more and process.leaks.has_leaked():
            process.takes_more = False

    def _after_end(self, process: _Process, place: str, how: str) -> None:
        records, suspects = list(process.records.values()), []
        for record in records:
            if record.verdict or not process.has_had_several:
                ended = ErrorCode.PROGRAM_ERROR, f"The program ended its process ({how})."
                code, cause = record.verdict or ended
                self._finish(record, record.row(None).with_error(code, f"{place}: {cause}"))
            elif record.awaits_model and not record.is_suspect:
                record.is_suspect = True  # it is trusted once
                self.start(record)
            else:
                suspects.append(record)
        for group in filter(None, (suspects[n::_GROUPS] for n in range(_GROUPS))):
            own = self._new(takes_more=False)
            for record in group:
                self._start_in(own, record)


def _row(record: ProgramRecord, name: str, values: list[Any]) -> Result:
    if record.verdict:
        place = f"{values[0]}: " if name == "stopped" else ""
        return record.row(None).with_error(record.verdict[0], place + record.verdict[1])
    if name == "done":
        return record.row(values[0])
    code = values[0] if values[0] in list(ErrorCode) else ErrorCode.PROGRAM_ERROR
    return record.row(None).with_error(ErrorCode(code), values[1])
