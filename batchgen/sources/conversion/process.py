"""Hands a file to a worker process, so that a hang or a crash in native code costs one file."""

import atexit
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from multiprocessing import Pipe

from batchgen.errors import BatchgenError, missing_extra
from batchgen.sources.conversion.result import MAX_CPU_SECONDS, MAX_MEMORY_BYTES, Converted

_LIBRARIES = ("anydoc", "lxml", "pdf_inspector", "pypdfium2")
# The worker limits its own CPU time, so that a busy machine fails no file. This limit on the wall
# clock is only for a worker that has frozen.
_MAX_WAIT_SECONDS = 5 * MAX_CPU_SECONDS
_MAX_CACHED_FILES = 256
_MAX_CACHED_CHARACTERS = 32 << 20
_TOO_SLOW = Converted(problem=f"it takes over the limit of {MAX_CPU_SECONDS} s to read. Split it")
_CRASHED = Converted(
    problem=f"it crashes its reader, or needs over the limit of {MAX_MEMORY_BYTES >> 30} GiB of "
    "memory. Split it, or save it again"
)


class _Worker:
    def __init__(self) -> None:
        if not all(map(importlib.util.find_spec, _LIBRARIES)):
            raise missing_extra("Reading a PDF or an Office file", "office")
        self._connection, other_end = Pipe()
        module = "batchgen.sources.conversion.worker"
        variables = {
            "PYTHONPATH": os.pathsep.join(path for path in sys.path if path),
            "RAYON_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(other_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a library's complaint may quote the document
                pass_fds=[other_end.fileno()],
                env=os.environ | variables,
                start_new_session=True,
            )
        try:
            failure = self._connection.recv()
        except EOFError:
            failure = "it ended at once"
        if failure:  # this is no file's fault, so it ends the run
            self.stop()
            raise BatchgenError(
                f"The process that reads documents could not start: {failure}.\n"
                "Finished records are saved. Install batchgen's `office` extra again."
            )

    def convert(self, data: bytes, extension: str) -> Converted:
        try:
            self._connection.send((data, extension, MAX_CPU_SECONDS))
            if not self._connection.poll(_MAX_WAIT_SECONDS):
                return _TOO_SLOW
            converted: Converted = self._connection.recv()
        except (EOFError, ConnectionError):
            ran_out_of_cpu_time = self._process.wait() == -signal.SIGPROF
            return _TOO_SLOW if ran_out_of_cpu_time else _CRASHED
        return converted

    def stop(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


_idle_workers: deque[_Worker] = deque()
# The checks before a run read the first files several times.
_cache: OrderedDict[tuple[bytes, str], Converted] = OrderedDict()
_cache_lock = threading.Lock()


def convert(data: bytes, extension: str) -> Converted:
    key = hashlib.sha256(data).digest(), extension
    if cached := _cache.get(key):
        return cached
    try:
        worker = _idle_workers.pop()
    except IndexError:
        worker = _Worker()
    converted = _convert_on(worker, data, extension)
    if converted is _CRASHED:  # an earlier file or a signal from outside may have been the cause
        converted = _convert_on(_Worker(), data, extension)
    _remember(key, converted)
    return converted


def _convert_on(worker: _Worker, data: bytes, extension: str) -> Converted:
    try:
        converted = worker.convert(data, extension)
    except BaseException:
        worker.stop()
        raise
    if converted is _CRASHED or converted is _TOO_SLOW:
        worker.stop()
    else:
        _idle_workers.append(worker)
    return converted


def _remember(key: tuple[bytes, str], converted: Converted) -> None:
    with _cache_lock:
        _cache[key] = converted
        size = sum(len(cached.text) for cached in _cache.values())
        while size > _MAX_CACHED_CHARACTERS or len(_cache) > _MAX_CACHED_FILES:
            _, oldest = _cache.popitem(last=False)
            size -= len(oldest.text)


@atexit.register
def stop_workers() -> None:
    while _idle_workers:
        _idle_workers.pop().stop()


os.register_at_fork(after_in_child=_idle_workers.clear)
