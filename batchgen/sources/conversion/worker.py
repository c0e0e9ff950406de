"""Converts one file after another, until its connection closes. `process.py` starts it."""

import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from batchgen.errors import describe
from batchgen.sources.conversion.result import MAX_MEMORY_BYTES


def serve(connection: Connection) -> None:
    """First sends None once it is ready, or else why it could not start."""
    try:
        from batchgen.sources.conversion.formats import convert
    except Exception as error:
        connection.send(describe(error))
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    connection.send(None)
    while True:
        data, extension, cpu_seconds = connection.recv()
        # With no handler, the signal ends the process even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        converted = convert(data, extension)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(converted)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
