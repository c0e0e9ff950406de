"""SIGINT and SIGTERM become one exception in the main thread. A second Ctrl-C exits at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from batchgen.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

received: int | None = None
_deferring = False


def install() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, _handle)


@contextmanager
def deferred() -> Iterator[None]:
    """Holds signals back while Ray starts. That must not be cut short, and Ray takes SIGTERM."""
    global _deferring, received
    _deferring = True
    try:
        yield
    except SystemExit:
        received = signal.SIGTERM
    finally:
        _deferring = False
        install()
    if received:
        raise Stopped(received)


def _handle(number: int, frame: object) -> None:
    global received
    if received == signal.SIGINT == number:
        os._exit(128 + number)
    first, received = received is None, received or number
    if first and not _deferring:
        raise Stopped(number)


def ignore() -> None:
    """Ignores signals in the last moments, once the outcome is settled."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
