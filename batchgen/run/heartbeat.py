"""Keeps the lease alive from a thread, and notices when the run must end."""

import threading
from contextlib import suppress
from types import TracebackType
from typing import Self

from batchgen.errors import BatchgenError, JobCancelled
from batchgen.state import lease
from batchgen.state.lease import Lease, Standing
from batchgen.state.output import Output


class Heartbeat:
    def __init__(self, output: Output, held: Lease, what: str = "job") -> None:
        """`what` is "job" or "chain", for the message about a cancel."""
        self._output = output
        self._lease = held
        self._what = what
        self._end_error: BatchgenError | None = None
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._ending.set()
        self._thread.join(1)
        with suppress(BatchgenError):  # then the next run waits for the lease to expire
            self._lease.beat(released=True)

    def raise_if_ended(self) -> None:
        if self._end_error:
            raise self._end_error

    def is_superseded(self) -> bool:
        """Asks storage whether a newer run has taken the lease."""
        return lease.standing(self._output, self._lease.number) is Standing.SUPERSEDED

    def refresh(self) -> Standing:
        """Asks storage now, so that `raise_if_ended` need not wait for the next beat."""
        standing = lease.standing(self._output, self._lease.number)
        if standing is Standing.SUPERSEDED:
            self._end_error = lease.superseded(self._output)
        elif standing is Standing.CANCELLED:
            self._end_error = JobCancelled(
                f"The {self._what} was cancelled. Submit it again to resume."
            )
        return standing

    def _beat(self) -> None:
        while not self._ending.wait(lease.HEARTBEAT_S):
            try:
                if self.refresh() is Standing.SUPERSEDED:
                    return
                self._lease.beat()
            except BatchgenError as error:
                self._end_error = error
