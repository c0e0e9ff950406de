"""Fetches a request's files and checks its grammar, before the request counts as in flight.

So a web host that hangs holds up only its own records, and is not taken for a stalled engine.
"""

import asyncio
import time
from collections import deque

import msgspec

from batchgen import jsontext
from batchgen.engines.base import TryAgain
from batchgen.errors import describe
from batchgen.records import InvalidRecord, Request
from batchgen.replica.grammar_check import GrammarCheck
from batchgen.replica.request_queue import RequestQueue
from batchgen.replica.settling import Settler
from batchgen.replica.tasks import PendingRequest
from batchgen.sources import media
from batchgen.spec.job import InputSpec

# A fetch that has taken this long no longer counts against `_MAX_RECENT`, so another may begin.
_SLOW_S = 1.0
_MAX_RECENT = 32
_MAX_AT_ONCE = 256


class Preparer:
    def __init__(
        self, spec: InputSpec, queue: RequestQueue, settler: Settler, grammar_check: GrammarCheck
    ) -> None:
        self._spec = spec
        self._queue = queue
        self._settler = settler
        self._grammar_check = grammar_check

    def take_prepared(self, unsent: deque[PendingRequest], count: int) -> list[PendingRequest]:
        """Takes up to `count` requests that can go now. Any that cannot begin to be prepared."""
        taken: list[PendingRequest] = []
        while unsent:
            if self._needs_preparing(unsent[0]):
                if not self._has_room():
                    break
                self._start(unsent.popleft())
            elif len(taken) < count:
                taken.append(unsent.popleft())
            else:
                break
        return taken

    def _needs_preparing(self, pending: PendingRequest) -> bool:
        if pending.prepared_body is not None:
            return False
        request = Request(pending.kind, msgspec.json.decode(pending.body))
        lacks_files = self._spec.media_paths and media.has_references(request.body)
        if lacks_files or not self._grammar_check.allows(request):
            return True
        pending.prepared_body = pending.body  # so that it is not decoded for this again
        return False

    def _has_room(self) -> bool:
        cutoff = time.monotonic() - _SLOW_S
        recent = [pending for pending in self._queue.preparing if pending.sent_at > cutoff]
        return len(recent) < _MAX_RECENT and len(self._queue.preparing) < _MAX_AT_ONCE

    def _start(self, pending: PendingRequest) -> None:
        pending.sent_at = time.monotonic()
        self._queue.preparing[pending] = asyncio.create_task(self._prepare(pending))

    async def _prepare(self, pending: PendingRequest) -> None:
        request = Request(pending.kind, msgspec.json.decode(pending.body))
        try:
            fetch_error = await self._fetch_files(pending, request)
            if not fetch_error:
                await self._grammar_check.require_enforced(request)
        except Exception as error:
            del self._queue.preparing[pending]
            self._settler.diagnose(pending, request, error)
            return
        del self._queue.preparing[pending]
        if fetch_error:
            self._settler.settle_unsent(pending, fetch_error)
        else:
            pending.prepared_body = jsontext.encode(request.body)
            self._queue.put_back(pending)

    async def _fetch_files(
        self, pending: PendingRequest, request: Request
    ) -> InvalidRecord | TryAgain | None:
        """Puts the files into the body. It returns its error, which is not the engine's fault."""
        if not self._spec.media_paths:
            return None
        try:
            files = await media.inline(request.body, self._spec)
        except InvalidRecord as error:
            return error
        except OSError as error:
            return TryAgain(f"Cannot fetch a file: {describe(error)}")
        pending.task.note_files(pending, files)
        return None
