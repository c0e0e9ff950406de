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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from batchgen.errors import describe
from batchgen.programs.loading import Program
from batchgen.programs.model import Model, Reply, RequestError, as_json
from batchgen.programs.run_keys import run_key

_MAX_FUNCTIONS_AT_ONCE = 64  # for each record
_MAX_TRACEBACKS = 20  # that a process prints
_tracebacks = itertools.count()
# The keys of the calls of `model.run` that the running code is inside, from the outermost.
_enclosing_runs: ContextVar[tuple[str, ...]] = ContextVar("enclosing_runs", default=())


class Execution(Model):
    """Is the `model` that the user's function gets."""

    def __init__(
        self,
        program: Program,
        send: Callable[..., None],
        load_tokenizer: Callable[[], Any],
        saved_results: dict[str, str],
    ) -> None:
        """`send` sends a message about this record. `saved_results` are those of `model.run`."""
        self._program = program
        self._send = send
        self._load_tokenizer = load_tokenizer
        self._saved_results = saved_results
        self._call_numbers = itertools.count()
        self._equal_runs: Counter[str] = Counter()
        self._replies: dict[int, asyncio.Future[Reply]] = {}  # by the call's number
        self._thread_ids: list[int] = []
        self._task: asyncio.Task[Any] | None = None

    def execute(self, record: dict[str, Any]) -> None:
        """Runs the user's function in this thread, and sends `done` or `failed`."""
        self._note_thread()
        with suppress(BaseException), asyncio.Runner() as runner:
            runner.get_loop().set_default_executor(
                ThreadPoolExecutor(_MAX_FUNCTIONS_AT_ONCE, initializer=self._note_thread)
            )
            try:
                value = runner.run(self._call(record))
                text = value if isinstance(value, str) else as_json(value, "What it returns")
                self._send("done", text)
            except BaseException as error:
                code, message = self._explain(error)
                self._send("failed", code, message)

    def deliver(self, call_number: int, outcome: dict[str, Any]) -> None:
        """Answers a request with an `Outcome`. It is called from another thread."""
        reply = self._replies.pop(call_number, None)
        if reply is None:
            return
        with suppress(RuntimeError):  # its loop has closed
            reply.get_loop().call_soon_threadsafe(_resolve, reply, outcome)

    def stop(self) -> str:
        """Cancels the program if it can, and returns the user's line that it was at.

        It is called from another thread.
        """
        frames = sys._current_frames()
        stacks = [
            traceback.extract_stack(frames[thread_id])
            for thread_id in self._thread_ids
            if thread_id in frames
        ]
        if self._task:
            stacks.append(_awaiting_stack(self._task))
            with suppress(RuntimeError):  # its loop has closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        for stack in stacks:
            if location := self._program.location_in(stack):
                return location
        return self._program.location

    async def _call(self, record: dict[str, Any]) -> Any:
        self._task = asyncio.current_task()
        try:
            return await self._program.function(record, self)
        finally:
            sys.stdout.flush()

    async def _request(self, kind: str, prompt: Any, params: dict[str, Any]) -> Reply:
        call = as_json([prompt, params], "A request")
        call_number = next(self._call_numbers)
        reply: asyncio.Future[Reply] = asyncio.Future()
        self._replies[call_number] = reply
        self._send("request", call_number, kind, call, _enclosing_runs.get())
        try:
            return await reply
        except asyncio.CancelledError:
            self._send("cancel", call_number)
            raise

    async def _result_of(self, function: Callable[..., Any], args: tuple[Any, ...]) -> str:
        enclosing = _enclosing_runs.get()
        # Equal calls are numbered within the `model.run` that makes them. When that one has a saved
        # result it makes none of them, which must not shift the numbers of other calls.
        call = run_key(function, args, self._program.global_names)
        if enclosing:
            call = f"{enclosing[-1]}/{call}"
        self._equal_runs[call] += 1
        key = f"{call}.{self._equal_runs[call]}"
        if key in self._saved_results:
            self._send("replayed", next(self._call_numbers), key, enclosing)
            return self._saved_results.pop(key)

        token = _enclosing_runs.set((*enclosing, key))
        try:
            result = await super()._result_of(function, args)
        finally:
            _enclosing_runs.reset(token)
        # Escaped to ASCII, so that half an emoji comes back from the journal as it was.
        result = json.dumps(json.loads(result))
        self._send("ran", key, result)
        return result

    def _tokenizer(self) -> Any:
        return self._load_tokenizer()

    def _note_thread(self) -> None:
        self._thread_ids.append(threading.get_ident())

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """Returns the row's error code and message. The first few tracebacks go to the log."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        stack = traceback.extract_tb(error.__traceback__)
        location = self._program.location_in(stack) or self._program.location
        if isinstance(error, RequestError):
            return str(error.code), f"{location}: {error}"
        if not isinstance(error, asyncio.CancelledError) and next(_tracebacks) < _MAX_TRACEBACKS:
            traceback.print_exception(error)
        return "program_error", f"{location}: {describe(error)}"


def _resolve(reply: asyncio.Future[Reply], outcome: dict[str, Any]) -> None:
    if reply.done():
        return
    if outcome["error_code"]:
        reply.set_exception(RequestError(outcome["error_message"], outcome["error_code"]))
    else:
        reply.set_result(Reply(**outcome["answer"]))


def _awaiting_stack(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """Follows a task's chain of `await`s, which is on no thread's stack while it waits."""
    frames = []
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return traceback.StackSummary.extract(frames)
