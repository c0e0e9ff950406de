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
_exit = os._exit


class _Process:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._lines, self._sending = link, link.makefile("rb"), threading.Lock()
        self._setup = json.loads(self._lines.readline())
        self._running: dict[int, Execution] = {}

    def serve(self) -> None:
        try:
            program = Program(*self._setup["program"])
        except Unusable as error:
            self._send("unusable", str(error))
            return
        self._send("ready", program.place, sorted(program.files))
        threading.Thread(target=self._keep_ticking, daemon=True).start()
        for line in self._lines:
            name, number, *rest = json.loads(line)
            if name == "start":
                tell = functools.partial(self._tell, number)
                self._running[number] = one = Execution(program, tell, self._tokenizer, rest[1])
                threading.Thread(target=one.main, args=rest[:1], daemon=True).start()
            elif name == "reply" and (waiting := self._running.get(number)):
                waiting.deliver(*rest)
            elif name == "stop" and (stopped := self._running.pop(number, None)):
                self._send("stopped", number, stopped.stop())

    def _tell(self, number: int, name: str, *values: Any) -> None:
        if number in self._running:
            self._send(name, number, *values)
            if name in ("done", "failed"):
                self._running.pop(number, None)

    def _send(self, *message: Any) -> None:
        if len(line := json.dumps(message).encode()) > MAX_MESSAGE_BYTES:
            raise ValueError(f"A request or a result is over {MAX_MESSAGE_BYTES >> 20} MiB.")
        with self._sending, suppress(OSError):
            self._link.sendall(line + b"\n")

    def _keep_ticking(self) -> None:
        """Records' time is counted in these, so that a busy process slows its own clock."""
        while True:
            time.sleep(TICK_S)
            self._send("tick")

    def _tokenizer(self) -> Any:
        from batchgen.render.chunking import tokenizer_of

        return tokenizer_of(pickle.loads(base64.b64decode(self._setup["job"])), "model.split")


class _WholeLines(io.TextIOWrapper):
    """Keeps the lines that records print at the same time apart."""

    _held = threading.local()

    def write(self, text: str) -> int:
        lines, end, self._held.text = (getattr(self._held, "text", "") + text).rpartition("\n")
        super().write(lines + end)
        return len(text)

    def flush(self) -> None:
        if getattr(self._held, "text", ""):
            self.write("\n")


def _leave_traces(trace: int) -> None:
    """However the process ends, short of SIGKILL, the line that it was at is written there."""
    own = os.getpid()

    def exit_with_trace(code: int) -> NoReturn:
        if os.getpid() == own:
            faulthandler.dump_traceback(trace, all_threads=False)
        _exit(code)

    os._exit = exit_with_trace  # type: ignore[assignment]
    faulthandler.enable(trace, all_threads=False)
    faulthandler.register(signal.SIGUSR1, trace)


if __name__ == "__main__":
    link, trace = map(int, sys.argv[1:])
    os.set_inheritable(link, False)
    _leave_traces(trace)
    sys.stdout = sys.stderr = _WholeLines(io.FileIO(1, "w"), "utf-8", "replace", write_through=True)
    try:
        _Process(socket.socket(fileno=link)).serve()
    finally:
        _exit(0)
