"""Keeps the last lines that an engine's processes have printed, to explain a failure."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchgen.secrets import redact

_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): |\berror: |\bFATAL\b")
# Ray and vLLM begin a line with its process, its level, its time and its place in the code.
_PREFIX = re.compile(r"^(\(.*?pid=\d+\) )*([A-Z]+ [\d: -]+\[.*?\] )?")
# vLLM's outer errors only point at the one that came first.
_POINTER = re.compile(r"root cause|initialization failed", re.I)
_KEPT_LINES = 400
_MAX_LINE_CHARS = 1000
_SHOWN_ERRORS = 4
_SHOWN_LAST_LINES = 8
_STDOUT = 1
_STDERR = 2


class OutputTail:
    """Gives child processes a pipe to write to, and copies it to standard error, redacted."""

    def __init__(self) -> None:
        reader, self.descriptor = os.pipe()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        threading.Thread(target=self._copy, args=(reader, os.dup(_STDERR)), daemon=True).start()

    def release(self) -> None:
        """Closes this process's writing end of the pipe. Call it once the children have theirs."""
        os.close(self.descriptor)

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Sends this process's output to the pipe, so that children started in here inherit it."""
        saved = {stream: os.dup(stream) for stream in (_STDOUT, _STDERR)}
        for stream in saved:
            os.dup2(self.descriptor, stream)
        try:
            yield
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            self.release()

    def cause(self) -> str:
        """Returns the last error lines, or else the last lines, indented to follow a message."""
        printed = list(self._lines)  # a copy, since another thread appends
        lines = [_PREFIX.sub("", line).strip()[:_MAX_LINE_CHARS] for line in printed]
        errors = [line for line in lines if _ERROR_LINE.search(line) and not _POINTER.search(line)]
        if errors:
            shown = list(dict.fromkeys(errors))[-_SHOWN_ERRORS:]
        else:
            shown = [line for line in lines if line][-_SHOWN_LAST_LINES:]
        return "".join(f"\n  {line}" for line in shown)

    def _copy(self, reader: int, destination: int) -> None:
        with open(reader, errors="replace") as source, open(destination, "w", buffering=1) as log:
            for line in source:
                redacted = redact(line)
                self._lines.append(redacted)
                with suppress(OSError):
                    log.write(redacted)
