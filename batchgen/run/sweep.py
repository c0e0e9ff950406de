"""Finds what the ordering, and dead readers and replicas, left in the output folder."""

import os
import time
from contextlib import suppress

from batchgen.state.cascade import work_folder
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

_MAX_STAGED_AGE_S = 600


def leftovers(output: Output, ledger: Ledger) -> list[str]:
    """Returns the files that a job with no work left does not need."""
    needed = {output.task_url(task) for task in ledger.tasks()}
    urls = []
    for folder in (output.tasks, output.segments):
        # Names begin with their snapshot's number. A later snapshot's files are a newer run's.
        next_snapshot = f"{folder}/{len(ledger.snapshots) + 1:04}"
        for entry in output.storage.files(folder):
            if entry.url not in needed and entry.url < next_snapshot:
                urls.append(entry.url)
    urls += [entry.url for entry in output.storage.files(output.journal)]
    if ledger.cascade:
        for number in ledger.cascade.labellings:
            urls += [entry.url for entry in output.storage.files(work_folder(output, number))]
    urls += [entry.url for entry in output.storage.files(output.scratch) if _is_old(entry.url)]
    return urls


def _is_old(path: str) -> bool:
    """An old staged file is a dead writer's. A new one may be a heartbeat that is on its way."""
    with suppress(OSError):
        return time.time() - os.stat(path).st_mtime > _MAX_STAGED_AGE_S
    return False
