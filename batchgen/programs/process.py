"""Is the process in which a program runs. `link.py` starts it, and lists the messages.

Run as `python -m batchgen.programs.process SOCKET TRACE`, with two inherited descriptors.
"""

import base64
import faulthandler
import functools
import io
import json
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from batchgen.programs.execution import Execution
from batchgen.programs.loading import Program, Unusable

TICK_S = 0.1
MAX_MESSAGE_BYTES = 64 << 20
_real_exit = os._exit


class _Server:
    """Reads the replica's messages, and runs each record in a thread."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._lines = link.makefile("rb")
        self._send_lock = threading.Lock()
        self._setup = json.loads(self._lines.readline())
        self._running: dict[int, Execution] = {}  # by the record's number

    def serve(self) -> None:
        try:
            program = Program(self._setup["name"], self._setup["root"], self._setup["modules"])
        except Unusable as error:
            self._send("unusable", str(error))
            return
        self._send("ready", program.location, sorted(program.files))
        threading.Thread(target=self._keep_ticking, daemon=True).start()
        for line in self._lines:
            match json.loads(line):
                case ["start", number, record, saved_results]:
                    self._start(program, number, record, saved_results)
                case ["reply", number, call_number, outcome]:
                    if execution := self._running.get(number):
                        execution.deliver(call_number, outcome)
                case ["stop", number]:
                    if execution := self._running.pop(number, None):
                        self._send("stopped", number, execution.stop())

    def _start(
        self, program: Program, number: int, record: dict[str, Any], saved_results: dict[str, str]
    ) -> None:
        send = functools.partial(self._send_about_record, number)
        execution = Execution(program, send, self._tokenizer, saved_results)
        self._running[number] = execution
        threading.Thread(target=execution.execute, args=(record,), daemon=True).start()

    def _send_about_record(self, number: int, name: str, *values: Any) -> None:
        """A record that was stopped may run on, but nothing more is sent about it."""
        if number in self._running:
            self._send(name, number, *values)
            if name in ("done", "failed"):
                self._running.pop(number, None)

    def _send(self, *message: Any) -> None:
        line = json.dumps(message).encode()
        if len(line) > MAX_MESSAGE_BYTES:
            raise ValueError(f"A request or a result is over {MAX_MESSAGE_BYTES >> 20} MiB.")
        with self._send_lock, suppress(OSError):
            self._link.sendall(line + b"\n")

    def _keep_ticking(self) -> None:
        """Records' time is counted in ticks, so that a busy process slows its own clock."""
        while True:
            time.sleep(TICK_S)
            self._send("tick")

    def _tokenizer(self) -> Any:
        from batchgen.render.chunking import tokenizer_of

        job = pickle.loads(base64.b64decode(self._setup["job"]))
        return tokenizer_of(job, "model.split")


class _WholeLines(io.TextIOWrapper):
    """Writes only whole lines, so that what records print at the same time does not mix."""

    _unfinished = threading.local()  # its `text` is what the thread has written since a newline

    def write(self, text: str) -> int:
        unwritten = getattr(self._unfinished, "text", "") + text
        lines, newline, rest = unwritten.rpartition("\n")
        self._unfinished.text = rest
        super().write(lines + newline)
        return len(text)

    def flush(self) -> None:
        if getattr(self._unfinished, "text", ""):
            self.write("\n")


def _write_stack_on_exit(trace_fd: int) -> None:
    """Has the stack written to that file on a crash, on `os._exit` and on SIGUSR1."""
    pid = os.getpid()

    def exit_with_trace(code: int) -> NoReturn:
        if os.getpid() == pid:  # and not in a child that the program has forked
            faulthandler.dump_traceback(trace_fd, all_threads=False)
        _real_exit(code)

    os._exit = exit_with_trace  # type: ignore[assignment]
    faulthandler.enable(trace_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR1, trace_fd)
    # Under Slurm, a replica has this signal blocked, and its children inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


if __name__ == "__main__":
    socket_fd, trace_fd = map(int, sys.argv[1:])
    os.set_inheritable(socket_fd, False)
    _write_stack_on_exit(trace_fd)
    sys.stdout = _WholeLines(io.FileIO(1, "w"), "utf-8", errors="replace", write_through=True)
    sys.stderr = sys.stdout
    try:
        _Server(socket.socket(fileno=socket_fd)).serve()
    finally:
        _real_exit(0)  # without waiting for the program's threads
