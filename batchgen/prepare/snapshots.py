"""Compares the input as it is now with the files that the job already holds."""

import os
from dataclasses import replace

from batchgen.errors import UsageError, listed
from batchgen.prepare import following
from batchgen.prepare.rereading import changed_settings, reads_alike
from batchgen.render.windows import digest
from batchgen.sources.files import weight
from batchgen.sources.listing import is_side_file
from batchgen.spec.job import InputSpec, Job
from batchgen.spec.paths import is_local
from batchgen.state.bitmaps import unpacked
from batchgen.state.documents import FORMAT_VERSION, InputFile, Snapshot, reading_of
from batchgen.state.ledger import FileState, Ledger
from batchgen.state.output import Output
from batchgen.storage.base import in_parallel

GROUP_BYTES = 256 << 20
GROUP_FILES = 2000
_OTHER_CUTS = ": it has cut answers, and input.allow_cut changed"


def next_snapshot(ledger: Ledger, found: list[InputFile], job: Job, sync: bool) -> Snapshot | None:
    """Returns the snapshot that brings the job up to date, or None if it already is."""
    spec, now = job.input, {file.url: file for file in found}
    kept: set[str] = set()
    dropped: list[str] = []
    conflicts: list[str] = []
    moved: list[InputFile] = []  # parts of an earlier job that has gone on
    # Such a part may be in several snapshots, with other rows in each.
    states: dict[str, list[FileState]] = {}
    for state in ledger.files():
        states.setdefault(state.file.url, []).append(state)
    for url, known in states.items():
        state, file = known[-1], now.get(_as_listed(url))
        then = ledger.origins.get(url)
        if then and file and file.origin and file.origin.lineage == then.lineage:
            if then.cut and then.takes_cut != file.origin.takes_cut:
                (dropped if sync else conflicts).append(url + _OTHER_CUTS * (not sync))
                continue
            is_lost = (
                one.unreadable or (not one.fully_read and one.file.content_tag != file.content_tag)
                for one in known
            )
            if any(is_lost):  # the version that was being read is gone
                dropped.append(url)
            else:
                kept.add(url)
                moved += [file] * following.has_changed(then, file.origin)
            continue
        change = _change(state, file, spec)
        if file and not change:
            change = _other_reading(state, file, job, ledger.snapshots[-1])
        # A file that could not be read is tried again once it is mended, or if that costs nothing.
        is_mended = change and change.startswith(("changed", "read otherwise"))
        retried = state.unreadable and (is_mended or not state.windows or sync)
        if retried or (change and sync):
            dropped.append(url)
        elif change:
            conflicts.append(f"{url}: {change}")
        else:
            kept.add(_as_listed(url))
    if conflicts:
        raise UsageError(
            f"The input is not what this job started with.\n{listed(conflicts)}\n"
            "Nothing was changed. Restore the files or the setting, or pass --sync-input to "
            "follow the input as it is now. Only the records that changed are run again."
        )
    new = [file for file in found if file.url not in kept]
    followed = in_parallel(lambda f: following.follow(ledger.origins[f.url], f, spec), moved)
    changes = {file.url: change for file, (change, _) in zip(moved, followed, strict=True)}
    new += [rest for _, rest in followed if rest]
    if not (new or dropped or changes or _has_other_settings(ledger.snapshots, spec)):
        return None
    size = sum(map(weight, new))
    number = len(ledger.snapshots) + 1
    reading = spec.format, spec.csv.model_dump()
    groups = group_files(new)
    drops = bool(dropped) or any(change.dropped for change in changes.values())
    snapshot = Snapshot(number, groups, size, *reading, dropped, changes=changes)
    return replace(snapshot, format_version=FORMAT_VERSION, keeps_answers=drops and bool(new))


def refuse_changes(output: Output, found: list[InputFile], job: Job) -> None:
    """Raises as `next_snapshot` would, and writes nothing. Usually it reads only the snapshots."""

    def state_of(file: InputFile) -> object:
        return file.content_tag, file.deleted, file.origin and file.origin.takes_cut

    states = {file.url: state_of(file) for file in found}
    snapshots = output.read_all(output.snapshots, Snapshot)
    recorded = (file for snapshot in snapshots for group in snapshot.groups for file in group)
    is_same = all(states.get(file.url) == state_of(file) for file in recorded)
    if not is_same or _has_other_settings(snapshots, job.input):
        next_snapshot(Ledger(output), found, job, sync=False)


def group_files(files: list[InputFile]) -> list[list[InputFile]]:
    groups: list[list[InputFile]] = []
    size = 0
    for file in files:
        size += weight(file)
        if not groups or size > GROUP_BYTES or len(groups[-1]) >= GROUP_FILES:
            groups.append([])
            size = weight(file)
        groups[-1].append(file)
    return groups


def _has_other_settings(snapshots: list[Snapshot], spec: InputSpec) -> bool:
    earlier = (spec.read_as(*reading_of(snapshot, snapshots[-1])) for snapshot in snapshots)
    return any(changed_settings(then, spec) for then in earlier)


def _other_reading(state: FileState, file: InputFile, job: Job, latest: Snapshot) -> str | None:
    if not (state.windows or state.fully_read):
        return None
    then = job.input.read_as(*reading_of(state.snapshot, latest))
    keys = changed_settings(then, job.input)
    if keys and (state.unreadable or not reads_alike(job, file, then)):
        return f"read otherwise, since {' and '.join(keys)} changed"
    return None


def _as_listed(url: str) -> str:
    """Format 1 stored a Python job's paths as they were written, relative ones too."""
    return os.path.abspath(url) if is_local(url) else url


def _change(state: FileState, now: InputFile | None, spec: InputSpec) -> str | None:
    is_skipped = now is None and spec.format != "document" and is_side_file(state.file.url)
    if is_skipped and state.fully_read:
        return None
    if now is None:
        gone = (
            "no longer in its table, after a delete, update or compaction"
            if state.file.view
            else "gone"
        )
        # A table's removed file may live on in a new one, whose rows would then run twice.
        may_go = spec.allow_removed and state.fully_read and not state.file.view
        return None if may_go else gone
    if unpacked(now.deleted) != unpacked(state.file.deleted):
        return "its table has deleted or replaced some of its rows"
    if now.content_tag == state.file.content_tag:
        return None
    count = len(state.digests)
    is_same = (
        known == digest(now, spec, index, count) for index, known in enumerate(state.digests)
    )
    return None if count and now.size == state.file.size and all(is_same) else "changed"
