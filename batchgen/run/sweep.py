"""Finds what the ordering, and dead readers and replicas, left in the output folder."""

import os
import time
from contextlib import suppress

from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_OLDEST_STAGED_S = 600


def leftovers(output: Output, ledger: Ledger) -> list[str]:
    """Returns the files that a job with no work left does not need."""
    real = {output.task_url(task) for window in ledger.windows() for task in window.tasks}
    spare = []
    for folder in (output.tasks, output.segments):
        newer = f"{folder}/{len(ledger.snapshots) + 1:04}"
        urls = [entry.url for entry in output.storage.files(folder)]
        spare += [url for url in urls if url not in real and url < newer]
    spare += [entry.url for entry in output.storage.files(output.journal)]
    return spare + [e.url for e in output.storage.files(output.scratch) if _is_old(e.url)]


def _is_old(path: str) -> bool:
    """Tells a dead writer's staged file from a heartbeat that is on its way."""
    with suppress(OSError):
        return time.time() - os.stat(path).st_mtime > _OLDEST_STAGED_S
    return False
