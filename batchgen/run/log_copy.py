"""Copies a run's log to the output folder as it grows, since the driver's disk may not last."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from batchgen.errors import Failure, StorageError, UsageError
from batchgen.run.periodic import Periodic
from batchgen.secrets import redact
from batchgen.state.output import Output

SHORTEST_INTERVAL_S = 3.0
LONGEST_INTERVAL_S = 120.0
_MAX_PIECE_BYTES = 4 << 20
_KEPT_RUNS = 10


class LogCopy:
    """A run that had nothing to do leaves no log, so that it hides none that matters."""

    def __init__(self, output: Output, run: int, log: Path | None, offset: int = 0) -> None:
        """What comes before `offset` is of earlier steps of a chain."""
        self._output, self._run, self._log = output, run, log
        self._offset, self._pieces = offset, 0
        self._has_begun, self._ending = threading.Event(), threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        self._ending.set()
        if error or self._has_begun.is_set():
            self._copy(f"{Failure.of(error).message if error else 'Every record has a result.'}\n")

    def begin(self) -> None:
        if self._log and not self._has_begun.is_set():
            self._has_begun.set()
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with suppress(StorageError):
            for run in _runs(self._output)[: 1 - _KEPT_RUNS]:
                self._output.clear(self._output.logs, f"{run}.")
        writes = Periodic(SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S)
        while not self._ending.wait(writes.interval_s):
            self._copy()

    def _copy(self, last_words: str = "") -> None:
        """Takes whole lines, so that no secret is cut in two and missed."""
        if self._log is None:
            return
        with self._lock, suppress(OSError, StorageError), self._log.open("rb") as file:
            size, note = self._log.stat().st_size, ""
            file.seek(max(self._offset, size - _MAX_PIECE_BYTES))
            if file.tell() > self._offset:
                file.readline()
                note = f"[{file.tell() - self._offset:,} bytes were left out]\n"
            start, data = file.tell(), file.read(_MAX_PIECE_BYTES)
            data = data[: data.rfind(b"\n") + 1]
            if text := redact(note + data.decode(errors="replace") + last_words):
                url = f"{self._output.logs}/{self._run:08}.{self._pieces:06}.log"
                self._output.storage.put(url, text.encode(errors="replace"))
                self._offset, self._pieces = start + len(data), self._pieces + 1


def read_logs(output: Output, *, every_run: bool = False) -> Iterator[str]:
    """Yields the latest run's log in pieces, or the logs of all the runs that are kept."""
    output.require_job()
    if not (runs := _runs(output)):
        raise UsageError(f"{output.url} holds no log yet. A run stores one within seconds.")
    for run in runs if every_run else runs[-1:]:
        if every_run:
            yield f"=== Run {int(run)}\n"
        for entry in output.storage.files(output.logs, f"{run}."):
            yield (output.storage.read(entry.url) or b"").decode(errors="replace")


def _runs(output: Output) -> list[str]:
    names = (entry.url.rpartition("/")[2] for entry in output.storage.files(output.logs))
    return sorted(set(filter(str.isdigit, (name.partition(".")[0] for name in names))))
