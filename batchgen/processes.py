"""Ends child processes, and keeps them from outliving this one.

`guard_group` sees to one process group. Ray's processes are in many groups, so `guard_descendants`
runs this file as a program that watches them all. It therefore imports nothing from batchgen.
"""

import asyncio
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

_POLL_S = 0.02
_WATCH_INTERVAL_S = 2


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if process.pid != os.getpid():
                process.kill()  # psutil checks that the id has not been reused


def wait_until_dead(processes: Collection[psutil.Process], max_s: float) -> None:
    deadline = time.monotonic() + max_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


async def end_processes(processes: Collection[psutil.Process]) -> None:
    """Kills them, and returns once they are gone. Until then they hold their GPU's memory."""
    kill_all(processes)
    while any(map(_is_alive, processes)):
        await asyncio.sleep(_POLL_S)


def members_of(group: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group:
                found.append(psutil.Process(pid))
    return found


def guard_group(group: int) -> int:
    """Kills a process group once the returned descriptor is closed, as it is when we die.

    The watcher is detached, so whatever kills this process and its children spares it.
    """
    reader, writer = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'
    subprocess.run(
        ["/bin/sh", "-c", script, str(group)],
        stdin=reader,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(reader)
    return writer


def guard_descendants(folder: str) -> "subprocess.Popen[bytes]":
    """Starts a watcher that kills our descendants when we die, and then removes the folder."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), folder],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


def _is_alive(process: psutil.Process) -> bool:
    """A dead orphan may stay a zombie. So does a process whose threads still free its memory."""
    try:
        is_over = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_over
    except psutil.Error:
        return False


def _descendants_at_death(parent: psutil.Process) -> set[psutil.Process]:
    """They cannot be looked up once it has died, so they are listed again and again."""
    descendants: set[psutil.Process] = set()
    while True:
        with suppress(psutil.Error):
            descendants = {process for process in descendants if process.is_running()}
            descendants.update(parent.children(recursive=True))
        has_died, _, _ = select.select([sys.stdin], [], [], _WATCH_INTERVAL_S)
        if has_died:
            return descendants


if __name__ == "__main__":
    kill_all(_descendants_at_death(psutil.Process(int(sys.argv[1]))))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
