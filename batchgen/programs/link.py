"""Starts a program's process, and talks to it in lines of JSON.

To it go `start`, `reply` and `stop`. From it come `ready` or `unusable`, then `tick`, and about a
record `request`, `cancel`, `ran`, `replayed`, and one of `done`, `failed` and `stopped`.
"""

import asyncio
import base64
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.processes import guard_group
from batchgen.programs.process import MAX_MESSAGE_BYTES
from batchgen.spec.job import Job

_IMPORT_S = 300
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_checked: set[object] = set()


class Link:
    def __init__(self, job: Job, output: int) -> None:
        """What the process prints goes to the descriptor `output`."""
        self._name, source = job.request.program, job.request.program_source
        self._socket, theirs = socket.socketpair()
        self._trace = tempfile.TemporaryFile()  # noqa: SIM115
        given = theirs.fileno(), self._trace.fileno()
        paths = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
        # With one hash seed, a prompt that is made from a set is the same after a resume.
        environment = {"PYTHONHASHSEED": "0"} | dict(os.environ) | {"PYTHONPATH": paths}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", "batchgen.programs.process", *map(str, given)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=given,
                start_new_session=True,
            )
        self._guard: int | None = guard_group(self._process.pid)
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._place, self._files = str(self._name), list[str]()
        self.is_ready = False
        program = self._name, source and source.root, source.modules if source else {}
        self._write({"program": program, "job": base64.b64encode(pickle.dumps(job)).decode()})

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, *message: Any) -> None:
        self._write(message)

    async def messages(self) -> AsyncIterator[list[Any]]:
        """Begins with `ready`, and ends with the process. Raises if the program cannot load."""
        reader, self._writer = await asyncio.open_unix_connection(
            sock=self._socket, limit=MAX_MESSAGE_BYTES + 1
        )
        self._writer.writelines(self._unsent)
        self._unsent.clear()
        try:
            first = await asyncio.wait_for(_next_message(reader), _IMPORT_S)
        except TimeoutError:
            first = ["unusable", f"Importing it took over {_IMPORT_S} s."]
        if not first or first[0] != "ready":
            cause = first[1] if first else "Importing it ended its process."
            raise UsageError(f"request.program, {self._name}, cannot be used.\n  {cause}")
        self._place, self._files, self.is_ready = first[1], first[2], True
        yield first
        while message := await _next_message(reader):
            yield message

    async def interrupt(self) -> None:
        """Ends a process that no longer answers, once it has noted where it is."""
        with suppress(OSError):
            self._process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(0.2)
        self.kill()

    def kill(self) -> None:
        """Also ends whatever the program has started."""
        if self._guard is not None:
            self._process.kill()
            os.close(self._guard)
            self._guard = None

    def ending(self) -> tuple[str, str]:
        """Returns the user's line at which the process ended, as far as it is known, and how."""
        self.kill()
        self._trace.seek(0)
        frames = _FRAME.findall(self._trace.read().decode(errors="replace"))
        own = (f"{file}:{line}" for file, line in frames if file in self._files)
        code = self._process.wait()
        how = f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
        return next(own, self._place), how

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._trace.close()
        (self._writer or self._socket).close()

    def _write(self, value: Any) -> None:
        line = jsontext.encode(value) + b"\n"
        if self._writer is None:
            self._unsent.append(line)
        elif not self._writer.is_closing():
            self._writer.write(line)


async def _next_message(reader: asyncio.StreamReader) -> list[Any] | None:
    with suppress(OSError, ValueError):  # it died, perhaps in the middle of a line
        message: list[Any] = jsontext.parse((await reader.readline()).decode())
        return message
    return None


def check_program(job: Job) -> None:
    """Raises UsageError if the job has a program that does not import, or has the wrong shape."""

    async def load() -> None:
        link = Link(job, 2)
        try:
            await anext(link.messages())
        finally:
            link.close()

    source = job.request.program_source
    if (
        job.request.program
        and (key := (job.request.program, source and source.digest)) not in _checked
    ):
        asyncio.run(load())
        _checked.add(key)
