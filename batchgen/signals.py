"""Turns the signals that stop a run into one exception in the main thread.

A second Ctrl-C exits at once.

Python discards an exception that is raised inside a finalizer, so long loops also call `check`.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchgen.errors import Stopped

# SIGUSR1 is the usual warning of a scheduler such as Slurm, and counts as SIGTERM.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_S = 0.1

received: int | None = None  # the first signal's number
_reason: str | None = None  # if this process has sent that signal itself
_holding = False


def install() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, _handle)


def check() -> None:
    if received:
        raise stopped(received)


def stopped(number: int) -> Stopped:
    return Stopped(number, _reason)


def cause_of(error: BaseException) -> BaseException:
    """Inside a call to Ray, any signal comes back as a plain KeyboardInterrupt."""
    return stopped(received) if received else error


def stop_because(reason: str) -> None:
    """Lets another thread end the run, with that message and the exit code of an unfinished job."""
    global _reason
    if received is None:
        _reason = reason
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def warning_hidden_from_children() -> Iterator[None]:
    """Slurm sends SIGUSR1 to every process of a step. It would kill Ray's before they can save."""
    if "SLURM_JOB_ID" in os.environ:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # a child inherits the mask
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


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
        received = signal.SIGTERM if number == signal.SIGUSR1 else number
        if not _holding:
            raise stopped(received)
    elif received == signal.SIGINT and number == signal.SIGINT:  # a second Ctrl-C
        os._exit(128 + number)


def ignore() -> None:
    """Ignores signals in the last moments, once the outcome is settled."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
