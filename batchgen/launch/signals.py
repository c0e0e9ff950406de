"""SIGINT and SIGTERM become one exception in the main thread. A second Ctrl-C exits at once.

Python discards an exception that is raised inside a finalizer, so long loops also call `check`.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchgen.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.1

received: int | None = None  # the first signal's number
_holding = False


def install() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, _handle)


def check() -> None:
    if received:
        raise Stopped(received)


def sleep(seconds: float) -> None:
    """Ends early on a signal, even one that is held."""
    deadline = time.monotonic() + seconds
    while not received:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            break
        time.sleep(min(left_s, _POLL_S))
    check()


@contextmanager
def held() -> Iterator[None]:
    """Only notes a signal, for `check` to raise. An exception can deadlock an HTTP client."""
    global _holding
    _holding = True
    try:
        yield
    finally:
        _holding = False


@contextmanager
def deferred() -> Iterator[None]:
    """Holds signals back while Ray starts, which must not be cut short, and then raises.

    Ray installs its own handler for SIGTERM, which raises SystemExit. So ours is put back.
    """
    global received
    try:
        with held():
            yield
    except SystemExit:
        received = signal.SIGTERM
    finally:
        install()
    check()


def _handle(number: int, frame: object) -> None:
    global received
    if received is None:
        received = number
        if not _holding:
            raise Stopped(number)
    elif received == signal.SIGINT and number == signal.SIGINT:  # a second Ctrl-C
        os._exit(128 + number)


def ignore() -> None:
    """Ignores signals in the last moments, once the outcome is settled."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
