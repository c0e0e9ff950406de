"""Tells when a program's process has leaked so much that a new one should take over."""

import resource

import psutil

MAX_GROWTH_BYTES = 1 << 30
_MAX_THREADS = 2000
_MAX_DESCRIPTORS = 4096
# Its running records must be able to finish with the descriptors that are left.
_USABLE_DESCRIPTOR_SHARE = 0.7


class LeakWatch:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._first_bytes: int | None = None

    def has_leaked(self) -> bool:
        """Ask only once a record has ended, so that what the program loads once is not counted."""
        try:
            process = psutil.Process(self._pid)
            held_bytes = process.memory_info().rss
            descriptors = process.num_fds()
            threads = process.num_threads()
        except psutil.Error:
            return False
        if self._first_bytes is None:
            self._first_bytes = held_bytes
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        max_descriptors = min(_MAX_DESCRIPTORS, soft_limit)
        return (
            held_bytes - self._first_bytes > MAX_GROWTH_BYTES
            or descriptors > _USABLE_DESCRIPTOR_SHARE * max_descriptors
            or threads > _MAX_THREADS
        )
