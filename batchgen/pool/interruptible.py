"""Keeps the driver awake while Ray's head does not answer.

A call to the head waits in C++, where Python runs no signal handler. After a minute of that, Ray
ends the process without a word.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import ParamSpec, TypeVar

from batchgen.errors import BatchgenError

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")

_RAYS_PATIENCE_S = 60
_TIME_TO_CONCLUDE_S = 15
# Another thread may be the one that receives a signal, which does not wake this one.
_WAKE_INTERVAL_S = 0.2


def interruptible(call: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """Has the main thread leave the call to another, and wait where a signal can reach it."""

    @functools.wraps(call)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        if threading.current_thread() is not threading.main_thread():
            return call(*args, **kwargs)
        future: Future[Value] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return _result_of(future)

    return wrapper


def _result_of(future: Future[Value]) -> Value:
    """It counts its own waits, so a driver that was itself frozen does not blame the head."""
    patience_s = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", _RAYS_PATIENCE_S))  # noqa: SIM112
    timeout_s = max(patience_s / 2, patience_s - _TIME_TO_CONCLUDE_S)
    for _ in range(round(timeout_s / _WAKE_INTERVAL_S)):
        if wait([future], _WAKE_INTERVAL_S).done:
            return future.result()
    raise BatchgenError(
        f"The Ray cluster was lost: its head has not answered for {timeout_s:g} s.\n"
        "Finished records are saved. Run the same command to resume."
    )
