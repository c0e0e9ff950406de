"""Runs one work item, which is a reader's or a merge's, a window at a time.

A window's work counts only once its manifest is stored, and a manifest is created once. So several
attempts at one work item can run at the same time, and no record is taken twice.
"""

from collections.abc import Iterator
from dataclasses import replace

from batchgen.order.merges import merge_windows
from batchgen.prepare.readers import read_group
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, Manifest, Scope
from batchgen.state.output import Output
from batchgen.state.preparation import OpenGroup, WorkItem


def run_work_item(
    job: Job, output: Output, scope: Scope, item: WorkItem, replicas: int | None = None
) -> Iterator[Manifest]:
    """Yields each window's stored manifest. If another attempt stored one first, it is adopted."""

    def windows_from(window: int, cursor: Cursor) -> Iterator[Manifest]:
        rest = replace(item, window=window, cursor=cursor)
        if isinstance(rest, OpenGroup):
            return read_group(job, output, scope, rest, replicas)
        return merge_windows(job, output, rest, replicas)

    number = item.window
    cursor: Cursor | None = item.cursor
    windows: Iterator[Manifest] | None = None
    while cursor is not None:
        stored = output.read(output.manifest_url(*item.key, number), Manifest)
        mine = None
        if stored is None:
            if windows is None:
                windows = windows_from(number, cursor)
            mine = next(windows)
            stored = output.add_manifest(mine)
        if stored != mine:
            windows = None  # the other attempt's window may end elsewhere, so start again there
        yield stored
        cursor = stored.next
        number += 1
