"""Compares the input as it is now with the files that the job already holds."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from batchgen.errors import AccessDeniedError, UsageError, listed
from batchgen.prepare import following
from batchgen.prepare.replacements import unfit_files
from batchgen.prepare.rereading import changed_settings, reads_alike
from batchgen.render.windows import digest
from batchgen.sources.files import weight
from batchgen.sources.listing import is_side_file
from batchgen.spec.job import InputSpec, Job
from batchgen.state.bitmaps import unpacked
from batchgen.state.documents import InputFile, Origin, Snapshot, reading_of
from batchgen.state.ledger import FileState, Ledger
from batchgen.state.output import Output
from batchgen.state.upgrade import listed_url
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import storage_for

GROUP_BYTES = 256 << 20
GROUP_FILES = 2000


class _Change(NamedTuple):
    cause: str
    is_new_version: bool = False


@dataclass
class _Comparison:
    """Sorts the files that a job holds, by their URLs."""

    kept: set[str] = field(default_factory=set)
    dropped: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)  # unchanged, but to be read anew
    conflicts: list[str] = field(default_factory=list)
    advanced: list[InputFile] = field(default_factory=list)  # parts of a job that has gone on

    def add_change(self, url: str, cause: str, sync: bool) -> None:
        if sync:
            self.dropped.append(url)
        else:
            self.conflicts.append(f"{url}: {cause}")


class InputUpdate(NamedTuple):
    snapshot: Snapshot | None  # None if there is nothing to add or to drop
    unfit: dict[str, str]  # files that may not replace any rows yet, each with the cause


def next_update(
    ledger: Ledger, found: list[InputFile], job: Job, sync: bool, outdated: Collection[str] = ()
) -> InputUpdate:
    """Works out what brings the job up to date. The `outdated` files are read again in any case."""
    spec = job.input
    files = _compare(ledger, found, job, sync, outdated)
    unfit = _hold_back(files, ledger, found, job)
    files.dropped += files.restarted  # never held back: their rows could not be completed
    has_other_settings = _has_other_settings(ledger.snapshots, spec)
    if unfit and has_other_settings:  # a snapshot's settings hold for all of the job's files
        return InputUpdate(None, unfit)
    new = [file for file in found if file.url not in files.kept]
    followed = in_parallel(
        lambda file: following.follow(ledger.origins[file.url], file, spec), files.advanced
    )
    changes = {file.url: change for file, (change, _) in zip(files.advanced, followed, strict=True)}
    new += [rest for _, rest in followed if rest]
    if not (new or files.dropped or changes or has_other_settings):
        return InputUpdate(None, unfit)
    drops = bool(files.dropped) or any(change.dropped for change in changes.values())
    may_be_back = any(sync or file.url in ledger.scope.dropped for file in new)
    snapshot = Snapshot(
        number=len(ledger.snapshots) + 1,
        groups=group_files(new, GROUP_BYTES),
        bytes=sum(map(weight, new)),
        format=spec.format,
        csv=spec.csv.model_dump(),
        dropped=files.dropped,
        changes=changes,
        allow_scanned_pages=spec.allow_scanned_pages,
        keeps_answers=drops or (may_be_back and ledger.has_dropped_answers),
    )
    return InputUpdate(snapshot, unfit)


def refuse_changes(output: Output, found: list[InputFile], job: Job) -> None:
    """Raises as `next_update` would, and writes nothing. Usually it reads only the snapshots."""

    def state_of(file: InputFile) -> object:
        return file.content_tag, file.deleted, file.origin and file.origin.takes_cut

    states = {file.url: state_of(file) for file in found}
    snapshots = output.read_all(output.snapshots, Snapshot)
    recorded = (file for snapshot in snapshots for group in snapshot.groups for file in group)
    is_same = all(states.get(file.url) == state_of(file) for file in recorded)
    if not is_same or _has_other_settings(snapshots, job.input):
        _compare(Ledger(output), found, job, sync=False)


def group_files(files: list[InputFile], max_bytes: float) -> list[list[InputFile]]:
    """One reader takes each group."""
    groups: list[list[InputFile]] = []
    size = 0
    for file in files:
        size += weight(file)
        if not groups or size > max_bytes or len(groups[-1]) >= GROUP_FILES:
            groups.append([])
            size = weight(file)
        groups[-1].append(file)
    return groups


def _compare(
    ledger: Ledger, found: list[InputFile], job: Job, sync: bool, outdated: Collection[str] = ()
) -> _Comparison:
    """Raises UsageError for a change that needs `sync`."""
    now = {file.url: file for file in found}
    # A part of an earlier job may be in several snapshots, with other rows in each.
    states: dict[str, list[FileState]] = {}
    for state in ledger.files():
        states.setdefault(state.file.url, []).append(state)
    files = _Comparison()
    for url, known in states.items():
        file = now.get(listed_url(url))
        then = ledger.origins.get(url)
        if file and url in outdated:
            files.dropped.append(url)
        elif then and file and file.origin and file.origin.lineage == then.lineage:
            _compare_part(files, known, then, file, sync)
        else:
            _compare_file(files, known[-1], file, job, ledger.snapshots[-1], sync)
    if files.conflicts:
        raise UsageError(
            f"The input is not what this job started with.\n{listed(files.conflicts)}\n"
            "Nothing was changed. Restore the files or the setting, or pass --sync-input to "
            "follow the input as it is now. Only the records that changed are run again."
        )
    return files


def _compare_part(
    files: _Comparison, known: list[FileState], then: Origin, file: InputFile, sync: bool
) -> None:
    assert file.origin
    is_version_lost = any(
        one.unreadable or (not one.fully_read and one.file.content_tag != file.content_tag)
        for one in known
    )
    if then.cut and then.takes_cut != file.origin.takes_cut:
        files.add_change(file.url, "it has cut answers, and input.allow_cut changed", sync)
    elif is_version_lost:
        files.dropped.append(file.url)
    else:
        files.kept.add(file.url)
        if following.has_changed(then, file.origin):
            files.advanced.append(file)


def _compare_file(
    files: _Comparison,
    state: FileState,
    file: InputFile | None,
    job: Job,
    latest: Snapshot,
    sync: bool,
) -> None:
    url = state.file.url
    change = _change(state, file, job.input)
    if file and not change:
        change = _other_reading(state, file, job, latest)
    # A file that could not be read is tried again once it is mended, or if that costs nothing.
    is_mended = change and change.is_new_version
    if state.unreadable and (is_mended or not state.windows or sync):
        files.dropped.append(url)
    elif change:
        files.add_change(url, change.cause, sync)
    elif state.is_place_lost:
        files.restarted.append(url)
    else:
        files.kept.add(listed_url(url))


def _hold_back(
    files: _Comparison, ledger: Ledger, found: list[InputFile], job: Job
) -> dict[str, str]:
    """Keeps the rows whose replacement cannot be read to its end. Returns the files at fault."""
    if not files.dropped:
        return {}
    now = {file.url: file for file in found}
    states = list(ledger.files())
    # An earlier job's parts are written whole, and may rightly lose all their rows.
    with_rows = {state.file.url for state in states if state.windows and not state.file.origin}
    at_risk = [listed_url(url) for url in files.dropped if url in with_rows]
    absent = [url for url in at_risk if url not in now]
    # A table's files are written whole too.
    changed = [now[url] for url in at_risk if url in now and not now[url].view]
    unfit = unfit_files(job, changed, needs_records=True)
    unfit |= dict.fromkeys(_empty_among(absent, job.input), "it is empty")
    unfit = {url: unfit[url] for url in ledger.with_answers(unfit)}
    held = set(unfit)

    # The records of a file that is gone may have moved to the new ones.
    gone = [url for url in absent if url not in unfit]
    known = {listed_url(state.file.url) for state in states}
    added = [file for file in found if file.url not in known]
    has_one_record_each = job.input.format == "document"
    if gone and not has_one_record_each and (cut := unfit_files(job, added, needs_records=False)):
        unfit |= cut
        held.update(gone, (file.url for file in added))

    files.dropped = [url for url in files.dropped if listed_url(url) not in held]
    files.kept |= held
    return unfit


def _empty_among(urls: list[str], spec: InputSpec) -> list[str]:
    """A listing leaves out the files of no bytes, so they look as if they were gone."""

    def is_empty(url: str) -> bool:
        try:
            entry = storage_for(url, spec.storage_options).stat(url)
        except AccessDeniedError:  # the job has moved to a place with other credentials
            return False
        return entry is not None and not entry.size

    return list(itertools.compress(urls, in_parallel(is_empty, urls)))


def _has_other_settings(snapshots: list[Snapshot], spec: InputSpec) -> bool:
    earlier = (_as_read(spec, snapshot, snapshots[-1]) for snapshot in snapshots)
    return any(changed_settings(then, spec) for then in earlier)


def _as_read(spec: InputSpec, snapshot: Snapshot, latest: Snapshot) -> InputSpec:
    return spec.read_as(*reading_of(snapshot, latest), latest.allow_scanned_pages)


def _other_reading(state: FileState, file: InputFile, job: Job, latest: Snapshot) -> _Change | None:
    if not (state.windows or state.fully_read):
        return None
    then = _as_read(job.input, state.snapshot, latest)
    keys = changed_settings(then, job.input)
    if keys and (state.unreadable or not reads_alike(job, file, then)):
        return _Change(f"read otherwise, since {' and '.join(keys)} changed", is_new_version=True)
    return None


def _change(state: FileState, now: InputFile | None, spec: InputSpec) -> _Change | None:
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
        return None if may_go else _Change(gone)
    if unpacked(now.deleted) != unpacked(state.file.deleted):
        return _Change("its table has deleted or replaced some of its rows")
    if now.content_tag == state.file.content_tag:
        return None
    count = len(state.digests)
    is_same = (
        known == digest(now, spec, index, count) for index, known in enumerate(state.digests)
    )
    if count and now.size == state.file.size and all(is_same):
        return None
    return _Change("changed", is_new_version=True)
