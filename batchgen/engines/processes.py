"""Keeps child processes from outliving this one, and keeps their last lines of output."""

import asyncio
import os
import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from batchgen.secrets import redact

_POLL_S = 0.05
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): |\berror: |\bFATAL\b")
_PREFIX = re.compile(r"^(\(.*?pid=\d+\) )*([A-Z]+ [\d: -]+\[.*?\] )?")
# vLLM's outer errors only point at the one that came first.
_POINTER = re.compile(r"root cause|initialization failed", re.I)


def guard_group(group: int) -> int:
    """Kill a process group once the returned descriptor is closed, as it is when we die.

    The watcher is detached, so whatever kills this process and its children spares it.
    """
    reader, writer = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["/bin/sh", "-c", script, str(group)],
        stdin=reader,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
        check=True,
    )
    os.close(reader)
    return writer


def members_of(group: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group:
                found.append(psutil.Process(pid))
    return found


async def end_processes(processes: list[psutil.Process]) -> None:
    """Kills them, and returns once they are gone. Until then they hold their GPU's memory."""
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    while any(map(_is_alive, processes)):
        await asyncio.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    """A killed process shows as a zombie while its other threads are still freeing memory."""
    try:
        is_over = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return bool(process.is_running() and not is_over)
    except psutil.NoSuchProcess:
        return False


class OutputTail:
    """Gives children a pipe to write to. Lines go on to standard error, less any secret."""

    def __init__(self) -> None:
        reader, self.descriptor = os.pipe()
        self._lines: deque[str] = deque(maxlen=400)
        threading.Thread(target=self._copy, args=(reader, os.dup(2)), daemon=True).start()

    def release(self) -> None:
        """Close our own end, once the children have theirs."""
        os.close(self.descriptor)

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Lends the pipe to children that other code starts."""
        saved = {number: os.dup(number) for number in (1, 2)}
        for number in saved:
            os.dup2(self.descriptor, number)
        try:
            yield
        finally:
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)
            self.release()

    def cause(self) -> str:
        """Returns the error lines that were printed, or failing those the last lines."""
        lines = [_PREFIX.sub("", line).strip()[:1000] for line in list(self._lines)]
        errors = [line for line in lines if _ERROR_LINE.search(line) and not _POINTER.search(line)]
        shown = list(dict.fromkeys(errors))[-4:] or [line for line in lines if line][-8:]
        return "".join(f"\n  {line}" for line in shown)

    def _copy(self, reader: int, destination: int) -> None:
        with open(reader, errors="replace") as source, open(destination, "w", buffering=1) as log:
            for line in source:
                self._lines.append(line := redact(line))
                with suppress(OSError):
                    log.write(line)
