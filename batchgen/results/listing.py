"""Finds the jobs at or under a folder, and reads their summaries."""

import os
import time
from dataclasses import dataclass, field

from batchgen.errors import AccessDeniedError, StorageError, UsageError
from batchgen.results.status import (
    PRESUMED_DEAD_S,
    as_interrupted,
    first_summary,
    is_alive,
    stored_summary,
)
from batchgen.results.summary import Summary
from batchgen.spec.paths import is_inside, is_local
from batchgen.state import lease
from batchgen.state.output import JOB_STATE, Output
from batchgen.storage.base import Storage, in_parallel

# A larger summary.json is another program's, and is not read.
_MAX_SUMMARY_BYTES = 64 << 20
_STATE_FOLDER = JOB_STATE.partition("/")[0]


@dataclass
class Listing:
    jobs: list[Summary] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about what could not be read


@dataclass
class _Visit:
    """Holds what one folder turned out to be: a job, or a folder with others in it."""

    job: Summary | None = None
    subfolders: list[str] = field(default_factory=list)
    warning: str | None = None


def find_jobs(storage: Storage, root: str) -> Listing:
    """Returns the jobs in the order of their paths. Each one's `output` is where it was found."""
    if is_local(root) and not os.path.isdir(root):
        storage.children(root)  # raises if the cause is that access is denied
        raise UsageError(f"There is no folder at {root}. Name a folder that holds jobs' outputs.")
    listing = Listing()
    links = _LinkFilter(root)
    visits = [_visit(storage, root)]
    while visits:
        subfolders = []
        for visit in visits:
            if visit.job:
                listing.jobs.append(visit.job)
            if visit.warning:
                listing.warnings.append(visit.warning)
            subfolders += links.unvisited(visit.subfolders)
        visits = in_parallel(lambda folder: _visit_or_warn(storage, folder), subfolders)
    listing.jobs.sort(key=lambda job: job.output.split("/"))
    return listing


class _LinkFilter:
    """Lets the walk follow links, but reach each folder once, and by its own path if it can."""

    def __init__(self, root: str) -> None:
        self._is_local = is_local(root)
        self._real_root = os.path.realpath(root)
        self._visited: set[str] = set()

    def unvisited(self, folders: list[str]) -> list[str]:
        if not self._is_local:
            return folders
        chosen = []
        for folder in folders:
            real = os.path.realpath(folder)
            leads_back = is_inside(real, self._real_root) or is_inside(self._real_root, real)
            if real in self._visited or (leads_back and os.path.islink(folder)):
                continue
            self._visited.add(real)
            chosen.append(folder)
        return chosen


def _visit_or_warn(storage: Storage, folder: str) -> _Visit:
    try:
        return _visit(storage, folder)
    except StorageError as error:
        if not (is_local(folder) or isinstance(error, AccessDeniedError)):
            raise  # the store is down, and every other folder would wait for it too
        return _Visit(warning=f"Any job in {folder} is left out. {_first_line(error)}")


def _visit(storage: Storage, folder: str) -> _Visit:
    output = Output(folder, storage)
    denial = None
    try:
        summary = _summary_in(output)
    except AccessDeniedError as error:  # a policy may deny this file, and allow the jobs below
        summary = None
        denial = error
    if summary:
        return _visit_job(output, summary)
    names = storage.subfolders(folder)
    if _STATE_FOLDER in names and storage.stat(output.job):
        if denial:
            raise denial
        return _visit_job_without_summary(output)
    return _Visit(subfolders=[f"{folder.removesuffix('/')}/{name}" for name in sorted(names)])


def _summary_in(output: Output) -> Summary | None:
    entry = output.storage.stat(output.summary)
    if entry is None or entry.size > _MAX_SUMMARY_BYTES:
        return None
    summary = stored_summary(output)
    if summary:
        summary.output = output.url  # the folder may have been moved, or mounted elsewhere
    return summary


def _visit_job(output: Output, summary: Summary) -> _Visit:
    """Only the lease tells a killed run from a live one, which may write no summary for long."""
    if summary.state != "running":
        return _Visit(summary)
    try:
        holder = lease.latest_holder(output)
    except StorageError as error:
        warning = f"The state of {output.url} is judged by its summary's age. {_first_line(error)}"
        age_s = time.time() - summary.timings.updated_at.timestamp()
        judged = summary if age_s < PRESUMED_DEAD_S else as_interrupted(summary)
        return _Visit(judged, warning=warning)
    if is_alive(holder):
        return _Visit(summary)
    latest = _summary_in(output) or summary  # the run may have ended since the first read
    if latest.state != "running":
        return _Visit(latest)
    return _Visit(as_interrupted(latest))


def _visit_job_without_summary(output: Output) -> _Visit:
    try:
        state = output.require_job()
    except UsageError as error:  # a newer batchgen wrote it
        return _Visit(warning=f"A job is left out. {_first_line(error)}")
    if is_alive(lease.latest_holder(output)):  # it has only just begun
        return _Visit(first_summary(output, state))
    return _Visit(
        warning=f"The job in {output.url} is left out, because its summary.json is missing or "
        "damaged. Its results do not depend on that file, and `batchgen status` counts them."
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
