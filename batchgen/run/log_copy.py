"""Copies a run's log to the output folder as it grows, since the driver's disk may not last."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

from batchgen import signals
from batchgen.errors import Failure, StorageError, UsageError
from batchgen.run.periodic import Periodic
from batchgen.secrets import redact
from batchgen.state.output import Output

MIN_INTERVAL_S = 3.0
MAX_INTERVAL_S = 120.0
_MAX_PIECE_BYTES = 4 << 20
_KEPT_EARLIER_RUNS = 9


class LogCopy:
    """A run that had nothing to do leaves no log, so that it hides none that matters."""

    def __init__(self, output: Output, run: int, log: Path | None, offset: int = 0) -> None:
        """The log's bytes before `offset` belong to earlier steps of a chain."""
        self._output = output
        self._run = run
        self._log = log
        self._offset = offset
        self._pieces = 0
        self._has_begun = threading.Event()
        self._ending = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        self._ending.set()
        if error:
            failure = Failure.of(signals.cause_of(error))
            self._copy(f"{failure.message}\n")
        elif self._has_begun.is_set():
            self._copy("Every record has a result.\n")

    def begin(self) -> None:
        if self._log and not self._has_begun.is_set():
            self._has_begun.set()
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with suppress(StorageError):
            for run in _runs(self._output)[:-_KEPT_EARLIER_RUNS]:
                self._output.clear(self._output.logs, f"{run}.")
        writes = Periodic(MIN_INTERVAL_S, MAX_INTERVAL_S)
        while not self._ending.wait(writes.interval_s):
            self._copy()

    def _copy(self, last_line: str = "") -> None:
        """Stores what the log has gained, as one piece."""
        if self._log is None:
            return
        with self._lock, suppress(OSError, StorageError), self._log.open("rb") as file:
            note = self._seek_to_new_lines(file, self._log.stat().st_size)
            start = file.tell()
            data = file.read(_MAX_PIECE_BYTES)
            # Only whole lines, so that no secret is cut in two and missed by `redact`.
            lines = data[: data.rfind(b"\n") + 1]
            if text := redact(note + lines.decode(errors="replace") + last_line):
                url = f"{self._output.logs}/{self._run:08}.{self._pieces:06}.log"
                self._output.storage.put(url, text.encode(errors="replace"))
                self._offset = start + len(lines)
                self._pieces += 1

    def _seek_to_new_lines(self, file: BinaryIO, size: int) -> str:
        """Skips the earliest if they do not fit in a piece, and then returns a note about that."""
        if size - self._offset <= _MAX_PIECE_BYTES:
            file.seek(self._offset)
            return ""
        file.seek(size - _MAX_PIECE_BYTES)
        file.readline()
        return f"[{file.tell() - self._offset:,} bytes were left out]\n"


def read_logs(output: Output, *, every_run: bool = False) -> Iterator[str]:
    """Yields the latest run's log in pieces, or the logs of all the runs that are kept."""
    output.require_job()
    runs = _runs(output)
    if not runs:
        raise UsageError(f"{output.url} holds no log yet. A run stores one within seconds.")
    if not every_run:
        runs = runs[-1:]
    for run in runs:
        if every_run:
            yield f"=== Run {int(run)}\n"
        for entry in output.storage.files(output.logs, f"{run}."):
            yield (output.storage.read(entry.url) or b"").decode(errors="replace")


def _runs(output: Output) -> list[str]:
    """Returns the numbers of the runs that have a log, as the pieces' names spell them."""
    runs = set()
    for entry in output.storage.files(output.logs):
        name = entry.url.rpartition("/")[2]
        run = name.partition(".")[0]
        if run.isdigit():
            runs.add(run)
    return sorted(runs)
