"""Runs the program on one record, with a thread and an event loop of its own.

So a record that blocks holds up no other.
"""

import asyncio
import itertools
import json
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

from batchgen.errors import describe
from batchgen.programs.loading import Program
from batchgen.programs.model import Model, Reply, RequestError, as_json
from batchgen.programs.run_keys import run_key

_MAX_FUNCTIONS_AT_ONCE = 64
_MAX_TRACEBACKS = 20
_tracebacks = itertools.count()
# The keys of the calls of `model.run` that the running code is inside, from the outermost.
_enclosing_runs: ContextVar[tuple[str, ...]] = ContextVar("enclosing_runs", default=())

Tell = Callable[..., None]


class Execution(Model):
    def __init__(
        self, program: Program, tell: Tell, tokenizer: Callable[[], Any], ran: dict[str, str]
    ) -> None:
        """`tell` sends a message about this record. `ran` has the journal's results of `run`."""
        self._program, self._tell, self._load_tokenizer, self._ran = program, tell, tokenizer, ran
        self._numbers, self._equal_runs = itertools.count(), Counter[str]()
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._threads: list[int] = []
        self._task: asyncio.Task[Any] | None = None

    def main(self, record: dict[str, Any]) -> None:
        self._note_thread()
        with suppress(BaseException), asyncio.Runner() as runner:
            runner.get_loop().set_default_executor(
                ThreadPoolExecutor(_MAX_FUNCTIONS_AT_ONCE, initializer=self._note_thread)
            )
            try:
                value = runner.run(self._call(record))
                text = value if isinstance(value, str) else as_json(value, "What it returns")
                self._tell("done", text)
            except BaseException as error:
                self._tell("failed", *self._failure(error))

    def deliver(self, number: int, reply: dict[str, Any]) -> None:
        """Is called from another thread."""

        def settle() -> None:
            if future and not future.done():
                if reply["error_code"]:
                    future.set_exception(RequestError(reply["error_message"], reply["error_code"]))
                else:
                    future.set_result(Reply(**reply["answer"]))

        if future := self._replies.pop(number, None):
            with suppress(RuntimeError):  # its loop has closed
                future.get_loop().call_soon_threadsafe(settle)

    def stop(self) -> str:
        """Is called from another thread. Returns where the program is, and cancels it if it can."""
        frames = sys._current_frames()
        stacks = [traceback.extract_stack(frames[one]) for one in self._threads if one in frames]
        if self._task:
            awaiting = ((one, one.f_lineno) for one in _frames_of(self._task.get_coro()))
            stacks.append(traceback.StackSummary.extract(awaiting))
            with suppress(RuntimeError):
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        return next(filter(None, map(self._program.place_in, stacks)), self._program.place)

    async def _call(self, record: dict[str, Any]) -> Any:
        self._task = asyncio.current_task()
        try:
            return await self._program.function(record, self)
        finally:
            sys.stdout.flush()

    async def _request(self, kind: str, prompt: Any, params: dict[str, Any]) -> Reply:
        asked = as_json([prompt, params], "A request")
        reply = self._replies[number := next(self._numbers)] = asyncio.Future[Reply]()
        self._tell("request", number, kind, asked, _enclosing_runs.get())
        try:
            return await reply
        except asyncio.CancelledError:
            self._tell("cancel", number)
            raise

    async def _result_of(self, function: Callable[..., Any], args: tuple[Any, ...]) -> str:
        enclosing = _enclosing_runs.get()
        # Equal calls are numbered within their caller, since a saved caller makes none of them.
        call = "/".join([*enclosing[-1:], run_key(function, args, self._program.global_names)])
        self._equal_runs[call] += 1
        key = f"{call}.{self._equal_runs[call]}"
        if key in self._ran:
            self._tell("replayed", next(self._numbers), key, enclosing)
            return self._ran.pop(key)
        token = _enclosing_runs.set((*enclosing, key))
        try:
            result = await super()._result_of(function, args)
        finally:
            _enclosing_runs.reset(token)
        # As ASCII, so that half an emoji comes back from the journal as it was.
        result = json.dumps(json.loads(result))
        self._tell("ran", key, result)
        return result

    def _tokenizer(self) -> Any:
        return self._load_tokenizer()

    def _note_thread(self) -> None:
        self._threads.append(threading.get_ident())

    def _failure(self, error: BaseException) -> tuple[str, str]:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        place = self._program.place_in(traceback.extract_tb(error.__traceback__))
        place = place or self._program.place
        if isinstance(error, RequestError):
            return str(error.code), f"{place}: {error}"
        if not isinstance(error, asyncio.CancelledError) and next(_tracebacks) < _MAX_TRACEBACKS:
            traceback.print_exception(error)
        return "program_error", f"{place}: {describe(error)}"


def _frames_of(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
