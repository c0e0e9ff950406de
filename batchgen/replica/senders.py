"""Gives batches of requests to `Engine.send`, in their order.

A sender is a coroutine that sends one request after another, so a request costs no new task.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from batchgen.engines.base import Engine, TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import Request
from batchgen.replica.tasks import PendingRequest

Replies = list[tuple[PendingRequest, JsonObject | Exception]]


class Senders:
    def __init__(self, engine: Engine, wake: Callable[[], None]) -> None:
        """`wake` is called when there are new replies."""
        self.engine = engine
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[PendingRequest, Request, Replies]] = deque()
        self._all: set[asyncio.Task[None]] = set()
        self._busy: dict[PendingRequest, asyncio.Task[None]] = {}
        self._idle: list[asyncio.Future[None]] = []  # what each idle sender is waiting for
        self._is_waking = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._unsent.clear()
        self._busy.clear()
        for sender in self._all:
            sender.cancel()

    def submit(self, requests: dict[PendingRequest, Request], replies: Replies) -> None:
        """Each reply, or the error in its place, is appended to `replies`."""
        self._unsent.extend(zip(requests, requests.values(), itertools.repeat(replies)))
        if not self._is_waking:
            # If the engine answers at once, one sender does the whole batch.
            self._is_waking = True
            self._wake_one()
            self._loop.call_soon(self._wake_the_rest)

    def cancel(self, requests: Iterable[PendingRequest]) -> None:
        unwanted = set(requests)
        kept = [
            (pending, request, replies)
            for pending, request, replies in self._unsent
            if pending not in unwanted
        ]
        self._unsent.clear()
        self._unsent.extend(kept)
        for pending in unwanted:
            if sender := self._busy.pop(pending, None):
                sender.cancel()

    def _wake_the_rest(self) -> None:
        self._is_waking = False
        for _ in range(len(self._unsent)):
            self._wake_one()

    def _wake_one(self) -> None:
        if self._idle:
            wake_up = self._idle.pop()
            if not wake_up.done():
                wake_up.set_result(None)
        else:
            sender = asyncio.create_task(self._keep_sending())
            self._all.add(sender)
            sender.add_done_callback(self._all.discard)

    async def _keep_sending(self) -> None:
        this_sender = asyncio.current_task()
        assert this_sender
        send = self.engine.send
        reply: JsonObject | Exception
        while True:
            while self._unsent:
                pending, request, replies = self._unsent.popleft()
                self._busy[pending] = this_sender
                try:
                    reply = await send(request)
                except Exception as error:
                    reply = error
                except asyncio.CancelledError:
                    reply = TryAgain("The engine cancelled the request.")
                if self._busy.pop(pending, None) is not this_sender:
                    return  # it was cancelled, whatever the engine made of that
                if not replies:
                    self._wake()
                replies.append((pending, reply))
                del pending, request, reply  # an idle sender must not keep a task in memory
            wake_up = self._loop.create_future()
            self._idle.append(wake_up)
            await wake_up
