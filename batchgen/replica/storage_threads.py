"""Runs a replica's storage operations beside its event loop, and notices when they hang."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Value = TypeVar("Value")

_THREADS = 24
OUTAGE_S = 5.0


class StorageThreads:
    """These are apart from the loop's own threads, which the engine needs during an outage."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "storage")
        self._began: dict[object, float] = {}  # of each running operation, oldest first

    @property
    def has_outage(self) -> bool:
        began = list(self._began.values())  # a copy, since other threads change it
        return bool(began) and time.monotonic() - began[0] > OUTAGE_S

    async def run(self, operation: Callable[..., Value], *arguments: Any) -> Value:
        def timed() -> Value:
            key = object()
            self._began[key] = time.monotonic()
            try:
                return operation(*arguments)
            finally:
                del self._began[key]

        return await asyncio.wrap_future(self._pool.submit(timed))

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.shutdown, cancel_futures=True)
