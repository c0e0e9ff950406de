"""Cleans up after a driver that was killed: some of Ray's agents would linger, and its folder too.

Run as `python reaper.py DRIVER_PID FOLDER`, with a pipe from the driver as standard input.
"""

import os
import select
import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_LOOK_INTERVAL_S = 2


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if process.pid != os.getpid():
                process.kill()  # psutil checks that the id has not been reused


def wait_until_dead(processes: Iterable[psutil.Process], max_s: float) -> None:
    """A dead orphan may stay a zombie."""
    deadline = time.monotonic() + max_s
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _watch(driver: psutil.Process) -> set[psutil.Process]:
    """Returns the driver's descendants when it died. They cannot be looked up afterwards."""
    family: set[psutil.Process] = set()
    while True:
        with suppress(psutil.Error):
            family = {p for p in family if p.is_running()} | set(driver.children(recursive=True))
        if select.select([sys.stdin], [], [], _LOOK_INTERVAL_S)[0]:
            return family


if __name__ == "__main__":
    kill_all(_watch(psutil.Process(int(sys.argv[1]))))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
