"""Starts a program's process, and talks to it in lines of JSON.

The first line to it has the program and the job. Every other line is a list: the name of a
message, and then its values. `record` is a record's number, and `call` is the number of one of its
calls. `runs` are the keys of the calls of `model.run` that a call was made in.

To the process:

    start     record, its fields, its saved results of `model.run`
    reply     record, call, an `Outcome`
    stop      record

From the process:

    ready     the function's file and line, the user's files    (it begins with one of these two)
    unusable  the reason
    tick                                                        (every `TICK_S`)
    request   record, call, the kind, `[prompt, params]` as JSON, runs
    cancel    record, call
    ran       record, key, result                               (a `model.run` has finished)
    replayed  record, call, key, runs                           (one has taken a saved result)
    done      record, text                                      (a record ends with one of these)
    failed    record, error code, message
    stopped   record, the file and line that it was at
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
from typing import Any, NamedTuple

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.processes import guard_group
from batchgen.programs.process import MAX_MESSAGE_BYTES
from batchgen.spec.job import Job

_IMPORT_TIMEOUT_S = 300
_TRACE_WRITING_S = 0.2
_STDERR = 2
# A line of the stack that `faulthandler` writes.
_FRAME = re.compile(r'File "(.*)", line (\d+)')
# The name and the digest of each program that `check_program` has passed.
_checked_programs: set[tuple[str, str | None]] = set()


class ProcessExit(NamedTuple):
    location: str  # the user's file and line, as far as they are known
    cause: str  # an exit code or a signal, in words


class Link:
    def __init__(self, job: Job, output: int) -> None:
        """What the process prints goes to the descriptor `output`."""
        self._name = job.request.program
        self._socket, child_socket = socket.socketpair()
        # The process writes its stack to this file when it crashes, exits or is interrupted.
        self._trace = tempfile.TemporaryFile()  # noqa: SIM115
        with child_socket:
            self._process = _start_process(child_socket.fileno(), self._trace.fileno(), output)
        self._guard: int | None = guard_group(self._process.pid)
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []  # until `messages` has connected
        # `ready` brings the function's real location, and the user's files.
        self._location = str(self._name)
        self._user_files: list[str] = []
        self.is_ready = False
        self._write(_setup_of(job))

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, *message: Any) -> None:
        self._write(message)

    async def messages(self) -> AsyncIterator[list[Any]]:
        """Yields `ready`, and then each message until the process ends.

        Raises UsageError if the program cannot be loaded.
        """
        reader, self._writer = await asyncio.open_unix_connection(
            sock=self._socket, limit=MAX_MESSAGE_BYTES + 1
        )
        self._writer.writelines(self._unsent)
        self._unsent.clear()
        ready = await self._until_ready(reader)
        _, self._location, self._user_files = ready
        self.is_ready = True
        yield ready
        while message := await _next_message(reader):
            yield message

    async def interrupt(self) -> None:
        """Kills a process that no longer answers, after it has written down where it is."""
        with suppress(OSError):
            self._process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(_TRACE_WRITING_S)
        self.kill()

    def kill(self) -> None:
        """Also ends whatever the program has started."""
        if self._guard is not None:
            self._process.kill()
            os.close(self._guard)
            self._guard = None

    def read_exit(self) -> ProcessExit:
        """Kills the process if it still runs, and returns where and how it ended."""
        self.kill()
        location = self._location_in_trace()
        code = self._process.wait()
        if code >= 0:
            return ProcessExit(location, f"exit code {code}")
        signal_number = -code
        return ProcessExit(location, signal.strsignal(signal_number) or f"signal {signal_number}")

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._trace.close()
        if self._writer:
            self._writer.close()
        else:
            self._socket.close()

    async def _until_ready(self, reader: asyncio.StreamReader) -> list[Any]:
        try:
            message = await asyncio.wait_for(_next_message(reader), _IMPORT_TIMEOUT_S)
        except TimeoutError:
            message = ["unusable", f"Importing it took over {_IMPORT_TIMEOUT_S} s."]
        if not message:
            message = ["unusable", "Importing it ended its process."]
        if message[0] == "ready":
            return message
        raise UsageError(f"request.program, {self._name}, cannot be used.\n  {message[1]}")

    def _location_in_trace(self) -> str:
        """Returns the user's innermost line in the trace, or else the function's first line."""
        self._trace.seek(0)
        trace = self._trace.read().decode(errors="replace")
        for file, line in _FRAME.findall(trace):
            if file in self._user_files:
                return f"{file}:{line}"
        return self._location

    def _write(self, value: Any) -> None:
        line = jsontext.encode(value) + b"\n"
        if self._writer is None:
            self._unsent.append(line)
        elif not self._writer.is_closing():
            self._writer.write(line)


def _start_process(socket_fd: int, trace_fd: int, output_fd: int) -> "subprocess.Popen[bytes]":
    import_paths = [path for path in sys.path if path]
    import_paths.append(str(Path(__file__).parents[2]))  # the folder that holds this batchgen
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(import_paths)
    # With one hash seed, a prompt that is made from a set is the same after a resume.
    environment.setdefault("PYTHONHASHSEED", "0")
    # -P keeps the working folder off the import path, and -u leaves the output unbuffered.
    return subprocess.Popen(
        [sys.executable, "-Pum", "batchgen.programs.process", str(socket_fd), str(trace_fd)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=(socket_fd, trace_fd),
        start_new_session=True,
    )


def _setup_of(job: Job) -> dict[str, Any]:
    """Returns the first line that the process reads."""
    source = job.request.program_source
    return {
        "name": job.request.program,
        "root": source.root if source else None,
        "modules": source.modules if source else {},
        "job": base64.b64encode(pickle.dumps(job)).decode(),
    }


async def _next_message(reader: asyncio.StreamReader) -> list[Any] | None:
    """Returns None if the process has died, perhaps in the middle of a line."""
    try:
        line = await reader.readline()
        message: list[Any] = jsontext.parse(line.decode())
    except (OSError, ValueError):
        return None
    return message


def check_program(job: Job) -> None:
    """Raises UsageError if the job has a program that does not import, or has the wrong shape."""
    if not job.request.program:
        return
    key = (job.request.program, job.request.program_digest)
    if key not in _checked_programs:
        asyncio.run(_load_once(job))
        _checked_programs.add(key)


async def _load_once(job: Job) -> None:
    link = Link(job, output=_STDERR)
    try:
        await anext(link.messages())
    finally:
        link.close()
