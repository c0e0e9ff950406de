"""A clock that stands still while any thread works, and jumps ahead once they all wait.

Under the `virtual_clock` fixture, a test waits out the product's real timeouts in no time, and a
busy machine changes nothing that it sees. The clock drives `time.monotonic`, `time.time`,
`time.sleep`, `threading.Event.wait` and new event loops. It cannot see other processes, so a test
that waits for one must keep the real clock.
"""

import asyncio
import itertools
import math
import os
import selectors
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import uvloop

from batchgen.scheduler.scheduler import Scheduler

real_monotonic = time.monotonic
real_sleep = time.sleep

READING_S = 1e-7  # each reading moves the clock, so that no two are equal
STEPS_PER_S = 1000  # alarms within one step ring together
MIN_POLL_S = 0.00005
MAX_POLL_S = 0.002
IDLE_CPU_S = 0.00002


class VirtualClock:
    def __init__(self):
        self._base = real_monotonic()
        self._to_wall = time.time() - self._base
        self._readings = itertools.count()
        self._alarms = {}  # when to call each function
        self._is_running = True
        self._thread = threading.Thread(target=self._keep_time, name="clock", daemon=True)
        self._thread.start()

    def stop(self):
        self._is_running = False
        self._thread.join()
        for ring in self._alarms.copy():
            ring()

    def monotonic(self):
        return self._base + next(self._readings) * READING_S

    def time(self):
        return self.monotonic() + self._to_wall

    def sleep(self, seconds):
        self.wait(threading.Event(), seconds)

    def wait(self, event, timeout=None):
        changed = event._cond
        has_rung = False

        def ring():
            nonlocal has_rung
            with changed:
                has_rung = True
                changed.notify_all()

        with self.alarm(timeout, ring) as real_timeout, changed:
            changed.wait_for(lambda: event.is_set() or has_rung, real_timeout)
        return event.is_set()

    @contextmanager
    def alarm(self, timeout, ring):
        """Calls `ring` after `timeout`. Yields the timeout to use for the real wait."""
        if timeout is None or timeout <= 0 or not self._is_running:
            yield timeout
            return
        self._alarms[ring] = self.monotonic() + timeout
        try:
            yield None
        finally:
            del self._alarms[ring]

    def _keep_time(self):
        poll_s = MIN_POLL_S
        while self._is_running:
            used_s = _cpu_of_other_threads()
            real_sleep(poll_s)
            seems_idle = _cpu_of_other_threads() - used_s < IDLE_CPU_S  # much cheaper to learn
            if self._alarms and seems_idle and other_threads_wait():
                self._jump()
                poll_s = MIN_POLL_S
            else:
                poll_s = min(2 * poll_s, MAX_POLL_S)

    def _jump(self):
        alarms = self._alarms.copy()
        if not alarms:
            return
        target = math.ceil(min(alarms.values()) * STEPS_PER_S + 0.01) / STEPS_PER_S
        self._base += max(0, target - self.monotonic())
        for ring, due in alarms.items():
            if due <= target:
                ring()


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__(_Selector(clock, self._wake))

    def _wake(self):
        with suppress(RuntimeError):  # it has closed
            self.call_soon_threadsafe(lambda: None)


class _Selector(selectors.DefaultSelector):
    def __init__(self, clock, wake):
        super().__init__()
        self._clock = clock
        self._wake = wake

    def select(self, timeout=None):
        with self._clock.alarm(timeout, self._wake) as real_timeout:
            return super().select(real_timeout)


def other_threads_wait():
    """Asks Linux. One thread may wake another while we look, so none may have run meanwhile."""
    try:
        before = _cpu_times()
        return all(map(_is_asleep, before)) and _cpu_times() == before
    except OSError:  # a thread has just ended
        return False


def _cpu_of_other_threads():
    return time.process_time() - time.thread_time()


def _cpu_times():
    threads = {int(name) for name in os.listdir("/proc/self/task")} - {threading.get_native_id()}
    return {thread: time.clock_gettime_ns(_cpu_clock_of(thread)) for thread in threads}


def _cpu_clock_of(thread):
    """Is what `pthread_getcpuclockid` computes, which needs a handle that C++ threads keep."""
    return ~thread << 3 | 6


def _is_asleep(thread):
    descriptor = os.open(f"/proc/self/task/{thread}/stat", os.O_RDONLY)
    try:
        after_name = os.read(descriptor, 64).rpartition(b")")[2]
    finally:
        os.close(descriptor)
    return after_name.split()[0] == b"S"


@pytest.fixture
def virtual_clock(request):
    """Ask for it before `server`. A slow test has real processes, so it keeps the real clock."""
    if request.node.get_closest_marker("slow"):
        yield
        return
    clock = VirtualClock()
    defaults = tuple(
        clock.monotonic if default is real_monotonic else default
        for default in Scheduler.__init__.__defaults__
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", clock.monotonic)
        patch.setattr(time, "time", clock.time)
        patch.setattr(time, "sleep", clock.sleep)
        patch.setattr(threading.Event, "wait", lambda *given, **named: clock.wait(*given, **named))
        patch.setattr(Scheduler.__init__, "__defaults__", defaults)
        for module in (asyncio, asyncio.events, uvloop):
            patch.setattr(module, "new_event_loop", lambda: VirtualLoop(clock))
        yield
    clock.stop()
