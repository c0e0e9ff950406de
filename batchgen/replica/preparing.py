"""Gets a request its files, and the engine's word on its grammar, before it takes a place.

So a host that hangs holds up only its own records, and is never taken for a stalled engine.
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

# A fetch that has taken this long makes room for another, up to the larger limit.
_SLOW_S = 1.0
_MAX_QUICK = 32
_MAX_AT_ONCE = 256


class Preparer:
    def __init__(
        self, spec: InputSpec, queue: RequestQueue, settler: Settler, grammar_check: GrammarCheck
    ) -> None:
        self._spec = spec
        self._queue = queue
        self._settler = settler
        self._grammar_check = grammar_check

    def take_prepared(self, line: deque[PendingRequest], count: int) -> list[PendingRequest]:
        """Takes up to `count` requests that lack nothing. Those that do are set to get it."""
        taken: list[PendingRequest] = []
        while line:
            if self._lacks_something(line[0]):
                if not self._has_room():
                    break
                self._start(line.popleft())
            elif len(taken) < count:
                taken.append(line.popleft())
            else:
                break
        return taken

    def _lacks_something(self, pending: PendingRequest) -> bool:
        if pending.prepared_body is None:
            request = Request(pending.kind, msgspec.json.decode(pending.body))
            lacks_files = self._spec.media_paths and media.has_references(request.body)
            if lacks_files or not self._grammar_check.allows(request):
                return True
            pending.prepared_body = pending.body
        return False

    def _has_room(self) -> bool:
        recent = time.monotonic() - _SLOW_S
        quick = sum(pending.sent_at > recent for pending in self._queue.preparing)
        return quick < _MAX_QUICK and len(self._queue.preparing) < _MAX_AT_ONCE

    def _start(self, pending: PendingRequest) -> None:
        pending.sent_at = time.monotonic()
        self._queue.preparing[pending] = asyncio.create_task(self._prepare(pending))

    async def _prepare(self, pending: PendingRequest) -> None:
        request = Request(pending.kind, msgspec.json.decode(pending.body))
        try:
            trouble = await self._fetch_files(pending, request)
            if not trouble:
                await self._grammar_check.require_enforced(request)
        except Exception as error:
            del self._queue.preparing[pending]
            self._settler.judge_error(pending, request, error)
            return
        del self._queue.preparing[pending]
        if trouble:
            self._settler.settle_unsent(pending, trouble)
        else:
            pending.prepared_body = jsontext.encode(request.body)
            self._queue.put_back(pending)

    async def _fetch_files(
        self, pending: PendingRequest, request: Request
    ) -> InvalidRecord | TryAgain | None:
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
