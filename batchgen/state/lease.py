"""The lease keeps two runs from paying for the same work. Exactly-once does not rest on it."""

import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import msgspec
import psutil

from batchgen.errors import OutputBusyError
from batchgen.state.output import Output

# Heartbeats are few, because each rewrites one object, and a versioned bucket keeps every version.
HEARTBEAT_S = 5.0
# A run is dead if its heartbeat has not moved for this long, by the watcher's own clock.
SILENCE_S = 12.0
_WATCH_INTERVAL_S = 0.25


class Standing(Enum):
    HELD = "held"
    CANCELLED = "cancelled"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Holder:
    number: int
    token: str
    host: str
    pid: int
    pid_space: str  # equal for two processes that can see each other's ids
    beat_at: float
    released: bool = False

    @property
    def is_over(self) -> bool:
        """Tells whether the run is known to have ended, without waiting for its silence."""
        if self.released:
            return True
        if not self.pid_space or self.pid_space != _pid_space():
            return False  # its process cannot be seen from here
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True
        except psutil.Error:
            return False


class Lease:
    def __init__(self, output: Output, holder: Holder, previous: Holder | None) -> None:
        self._output = output
        self._holder = holder
        self.number = holder.number
        self.follows_clean_end = previous is None or previous.released

    @classmethod
    def acquire(cls, output: Output) -> "Lease":
        """Raises OutputBusyError if a live run holds the lease."""
        previous = latest_holder(output)
        number = 1
        if previous:
            if alive := watch(output, previous):
                raise _busy(output, alive)
            number = previous.number + 1
        mine = Holder(
            number=number,
            token=uuid.uuid4().hex,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_pid_space(),
            beat_at=time.time(),
        )
        winner = output.create_once(_url(output, number), mine)
        if winner != mine or standing(output, number) is Standing.SUPERSEDED:
            raise _busy(output, winner)
        _delete_leases_before(output, number - 1)
        return cls(output, mine, previous)

    def store_honours_conditions(self) -> bool:
        """Tries to create the lease a second time, which a store must refuse."""
        data = msgspec.json.encode(self._holder)
        return not self._output.storage.create(_url(self._output, self.number), data)

    def beat(self, *, released: bool = False) -> None:
        self._holder = replace(self._holder, beat_at=time.time(), released=released)
        self._output.storage.put(_url(self._output, self.number), msgspec.json.encode(self._holder))


def latest_holder(output: Output) -> Holder | None:
    numbers = [_number(name) for name in _names(output) if name.endswith(".json")]
    if not numbers:
        return None
    return output.read(_url(output, max(numbers)), Holder)


def watch(output: Output, holder: Holder) -> Holder | None:
    """Waits for a sign of life, and returns the live holder. Returns None if the run is over."""
    deadline = time.monotonic() + SILENCE_S
    while not holder.is_over and time.monotonic() < deadline:
        time.sleep(min(_WATCH_INTERVAL_S, SILENCE_S))
        latest = latest_holder(output) or holder
        if latest != holder and not latest.is_over:
            return latest
        holder = latest
    return None


def standing(output: Output, number: int) -> Standing:
    names = _names(output)
    if any(_number(name) > number for name in names):
        return Standing.SUPERSEDED
    if f"{number:08}.cancel" in names:
        return Standing.CANCELLED
    return Standing.HELD


def request_cancel(output: Output, number: int) -> None:
    output.storage.put(f"{output.leases}/{number:08}.cancel", b"{}")


def superseded(output: Output) -> OutputBusyError:
    return OutputBusyError(f"A newer run has taken over {output.url}, so this one has stopped.")


def _delete_leases_before(output: Output, number: int) -> None:
    for name in _names(output):
        if _number(name) < number:
            output.storage.delete(f"{output.leases}/{name}")


def _names(output: Output) -> list[str]:
    return [entry.url.rpartition("/")[2] for entry in output.storage.files(output.leases)]


def _number(name: str) -> int:
    digits = name.partition(".")[0]
    return int(digits) if digits.isdigit() else 0


def _url(output: Output, number: int) -> str:
    return f"{output.leases}/{number:08}.json"


def _pid_space() -> str:
    """Names this boot and this PID namespace. Returns "" where the system does not tell."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
    return ""


def _busy(output: Output, holder: Holder) -> OutputBusyError:
    return OutputBusyError(
        f"Another run holds {output.url} (process {holder.pid} on {holder.host}).\n"
        "Nothing was changed. Follow it with `batchgen status`, or stop it with `batchgen cancel`."
    )
