"""Keeps the last lines that an engine's processes have printed, to explain a failure."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchgen.secrets import redact

_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): |\berror: |\bFATAL\b")
_PREFIX = re.compile(r"^(\(.*?pid=\d+\) )*([A-Z]+ [\d: -]+\[.*?\] )?")
# vLLM's outer errors only point at the one that came first.
_POINTER = re.compile(r"root cause|initialization failed", re.I)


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
