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

received: int | None = None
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
    while not received and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
    check()


@contextmanager
def held() -> Iterator[None]:
    """Only notes a signal, for `check` to raise. One raised in an HTTP client can deadlock it."""
    global _holding
    _holding = True
    try:
        yield
    finally:
        _holding = False


@contextmanager
def deferred() -> Iterator[None]:
    """Holds signals back while Ray starts. That must not be cut short, and Ray takes SIGTERM."""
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
    if received == signal.SIGINT == number:
        os._exit(128 + number)
    first, received = received is None, received or number
    if first and not _holding:
        raise Stopped(number)


def ignore() -> None:
    """Ignores signals in the last moments, once the outcome is settled."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
