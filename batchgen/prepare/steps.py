"""Runs one step, a window at a time. A create-once manifest makes each window's work real."""

from collections.abc import Iterator
from dataclasses import replace

from batchgen.order.merges import merge_windows
from batchgen.prepare.readers import read_group
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor, Manifest, Scope
from batchgen.state.output import Output
from batchgen.state.preparation import OpenGroup, Step


def run_step(
    job: Job, output: Output, scope: Scope, step: Step, replicas: int | None = None
) -> Iterator[Manifest]:
    """Yields each window's stored manifest. If another attempt stored one first, it is adopted."""

    def windows_from(rest: Step) -> Iterator[Manifest]:
        if isinstance(rest, OpenGroup):
            return read_group(job, output, scope, rest, replicas)
        return merge_windows(job, output, rest, replicas)

    number = step.window
    cursor: Cursor | None = step.cursor
    windows: Iterator[Manifest] | None = None
    while cursor is not None:
        stored = output.read(output.manifest_url(*step.key, number), Manifest)
        mine = None
        if stored is None:
            windows = windows or windows_from(replace(step, window=number, cursor=cursor))
            mine = next(windows)
            stored = output.add_manifest(mine)
        if stored != mine:
            windows = None
        yield stored
        cursor, number = stored.next, number + 1
