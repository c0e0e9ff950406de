"""Fetches a request's images and recordings before it takes a place among those in flight.

So a host that hangs holds up only its own records, and is never taken for a stalled engine.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from batchgen import jsontext
from batchgen.engines.base import TryAgain
from batchgen.errors import describe
from batchgen.records import InvalidRecord, Result
from batchgen.replica.attempt import SendLater, failed_try
from batchgen.replica.tasks import PendingRequest
from batchgen.sources import media
from batchgen.spec.job import Job

# A fetch that has taken this long makes room for another, up to the larger limit.
_SLOW_S = 1.0
_MOST_QUICK = 32
_MOST_AT_ONCE = 256


class Fetcher:
    def __init__(
        self,
        job: Job,
        done: Callable[[PendingRequest, Result | SendLater | None], None],
        fail: Callable[[Exception], None],
    ) -> None:
        """`done` gets None if the request can now be sent. `fail` gets what ends the job."""
        self._job, self._done, self._fail = job, done, fail
        self._may_have_files = bool(job.input.media_paths)
        self._running: dict[PendingRequest, tuple[asyncio.Task[None], float]] = {}
        self._bodies: dict[PendingRequest, bytes] = {}  # of those that lack nothing

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def has_room(self) -> bool:
        recent = time.monotonic() - _SLOW_S
        quick = sum(began > recent for _, began in self._running.values())
        return quick < _MOST_QUICK and len(self._running) < _MOST_AT_ONCE

    def lacks_files(self, pending: PendingRequest) -> bool:
        if not self._may_have_files or pending in self._bodies:
            return False
        if pending in self._running or media.has_references(msgspec.json.decode(pending.body)):
            return True
        self._bodies[pending] = pending.body
        return False

    def body_of(self, pending: PendingRequest) -> bytes:
        return self._bodies.get(pending, pending.body)

    def start(self, pending: PendingRequest) -> None:
        if pending not in self._running:
            self._running[pending] = asyncio.create_task(self._run(pending)), time.monotonic()

    def forget(self, pending: PendingRequest) -> None:
        """Frees the request's files. Another try fetches them again."""
        self._bodies.pop(pending, None)
        if running := self._running.pop(pending, None):
            running[0].cancel()

    def stop(self) -> list[PendingRequest]:
        """Returns the requests whose fetches it has ended."""
        for pending in (unfetched := list(self._running)):
            self.forget(pending)
        return unfetched

    async def _run(self, pending: PendingRequest) -> None:
        try:
            failure = await self._fetch(pending)
            if self._running.pop(pending, None):
                self._done(pending, failure)
        except Exception as error:
            self._fail(error)

    async def _fetch(self, pending: PendingRequest) -> Result | SendLater | None:
        body = msgspec.json.decode(pending.body)
        try:
            files = await media.inline(body, self._job.input)
        except InvalidRecord as error:
            return Result.error(error.code, str(error), pending.attempts + 1)
        except OSError as error:
            cause = TryAgain(f"Cannot fetch a file: {describe(error)}")
            return failed_try(self._job, pending, cause)
        pending.task.note_files(pending, files)
        self._bodies[pending] = jsontext.encode(body)
        return None
