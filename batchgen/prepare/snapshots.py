"""Compares the input as it is now with the files that the job already holds."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from batchgen.errors import UsageError, listed
from batchgen.prepare import following
from batchgen.prepare.replacements import hold_back
from batchgen.prepare.rereading import changed_settings, reads_alike
from batchgen.render.windows import digest
from batchgen.sources.files import weight
from batchgen.sources.listing import is_side_file
from batchgen.spec.job import InputSpec, Job
from batchgen.state.bitmaps import unpacked
from batchgen.state.documents import Change, InputFile, Origin, Snapshot, reading_of
from batchgen.state.ledger import FileState, Ledger
from batchgen.state.output import Output
from batchgen.state.upgrade import listed_url
from batchgen.storage.base import in_parallel

# The most that one reader takes.
GROUP_BYTES = 256 << 20
GROUP_FILES = 2000


class _Difference(NamedTuple):
    """Says why a file's rows no longer match the input."""

    cause: str
    may_read_differently: bool = False  # so a file that was unreadable may have been mended


@dataclass
class _Comparison:
    """Says what becomes of each file that the job holds."""

    kept: set[str] = field(default_factory=set)
    dropped: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)  # unchanged, but to be read from the start
    conflicts: list[str] = field(default_factory=list)  # lines for the error message
    # Parts of an earlier job that have been retried, or have lost rows.
    changed_parts: list[InputFile] = field(default_factory=list)

    def add_change(self, url: str, cause: str, sync: bool) -> None:
        if sync:
            self.dropped.append(url)
        else:
            self.conflicts.append(f"{url}: {cause}")


class InputUpdate(NamedTuple):
    snapshot: Snapshot | None  # None if there is nothing to add or to drop
    unfit: dict[str, str]  # files that may not replace any rows yet, each with the cause


def next_update(
    ledger: Ledger, listing: list[InputFile], job: Job, sync: bool, outdated: Collection[str] = ()
) -> InputUpdate:
    """Works out what brings the job up to date. The `outdated` files are read again in any case."""
    spec = job.input
    comparison = _compare(ledger, listing, job, sync, outdated)
    held = hold_back(comparison.dropped, ledger, listing, job)
    has_other_settings = _has_other_settings(ledger.snapshots, spec)
    if held.unfit and has_other_settings:  # a snapshot's settings hold for all of the job's files
        return InputUpdate(None, held.unfit)

    dropped = [url for url in comparison.dropped if listed_url(url) not in held.urls]
    dropped += comparison.restarted  # never held back, since their rows could not be completed
    kept = comparison.kept | held.urls
    changes, parts_to_read = _follow_parts(comparison.changed_parts, ledger, spec)
    new_files = [file for file in listing if file.url not in kept] + parts_to_read
    if not (new_files or dropped or changes or has_other_settings):
        return InputUpdate(None, held.unfit)

    drops_rows = bool(dropped) or any(change.dropped for change in changes.values())
    # Records that an earlier sync dropped may be back in the new files.
    may_be_back = any(sync or file.url in ledger.scope.dropped for file in new_files)
    snapshot = Snapshot(
        number=len(ledger.snapshots) + 1,
        groups=group_files(new_files, GROUP_BYTES),
        bytes=sum(map(weight, new_files)),
        format=spec.format,
        csv=spec.csv.model_dump(),
        dropped=dropped,
        changes=changes,
        allow_scanned_pages=spec.allow_scanned_pages,
        keeps_answers=drops_rows or (may_be_back and ledger.has_dropped_answers),
    )
    return InputUpdate(snapshot, held.unfit)


def _follow_parts(
    changed_parts: list[InputFile], ledger: Ledger, spec: InputSpec
) -> tuple[dict[str, Change], list[InputFile]]:
    """Returns each part's change by its URL, and the parts that have new rows to run."""

    def follow(part: InputFile) -> tuple[Change, InputFile | None]:
        return following.follow(ledger.origins[part.url], part, spec)

    changes = {}
    to_read = []
    followed = in_parallel(follow, changed_parts)
    for part, (change, with_new_rows) in zip(changed_parts, followed, strict=True):
        changes[part.url] = change
        if with_new_rows:
            to_read.append(with_new_rows)
    return changes, to_read


def refuse_changes(output: Output, listing: list[InputFile], job: Job) -> None:
    """Raises as `next_update` would, and writes nothing. Usually it reads only the snapshots."""
    versions = {file.url: _version_of(file) for file in listing}
    snapshots = output.read_all(output.snapshots, Snapshot)
    recorded = (file for snapshot in snapshots for group in snapshot.groups for file in group)
    is_same = all(versions.get(file.url) == _version_of(file) for file in recorded)
    if not is_same or _has_other_settings(snapshots, job.input):
        _compare(Ledger(output), listing, job, sync=False)


def _version_of(file: InputFile) -> object:
    """Returns a value that stays equal for as long as the file gives the same records."""
    takes_cut = file.origin.takes_cut if file.origin else None
    return file.content_tag, file.deleted, takes_cut


def group_files(files: list[InputFile], max_bytes: float) -> list[list[InputFile]]:
    """Divides the files, in order, into groups. One reader takes each group."""
    groups: list[list[InputFile]] = []
    group_bytes = 0
    for file in files:
        size = weight(file)
        if not groups or group_bytes + size > max_bytes or len(groups[-1]) >= GROUP_FILES:
            groups.append([])
            group_bytes = 0
        groups[-1].append(file)
        group_bytes += size
    return groups


def _compare(
    ledger: Ledger, listing: list[InputFile], job: Job, sync: bool, outdated: Collection[str] = ()
) -> _Comparison:
    """Raises UsageError for a change that needs `sync`."""
    listed_files = {file.url: file for file in listing}
    # A part of an earlier job may be in several snapshots, with other rows in each.
    states_by_url: dict[str, list[FileState]] = {}
    for state in ledger.files():
        states_by_url.setdefault(state.file.url, []).append(state)

    comparison = _Comparison()
    for url, states in states_by_url.items():
        file = listed_files.get(listed_url(url))
        last_seen = ledger.origins.get(url)
        if file and url in outdated:
            comparison.dropped.append(url)
        elif file and last_seen and _is_same_part(file, last_seen):
            _compare_part(comparison, states, last_seen, file, sync)
        else:
            _compare_file(comparison, states[-1], file, job, ledger.snapshots[-1], sync)
    if comparison.conflicts:
        raise UsageError(
            f"The input is not what this job started with.\n{listed(comparison.conflicts)}\n"
            "Nothing was changed. Restore the files or the setting, or pass --sync-input to "
            "follow the input as it is now. Only the records that changed are run again."
        )
    return comparison


def _is_same_part(file: InputFile, last_seen: Origin) -> bool:
    """A part that was rewritten is the same. One that was deleted and made again is not."""
    return file.origin is not None and file.origin.lineage == last_seen.lineage


def _compare_part(
    comparison: _Comparison, states: list[FileState], last_seen: Origin, file: InputFile, sync: bool
) -> None:
    assert file.origin
    if last_seen.cut and last_seen.takes_cut != file.origin.takes_cut:
        comparison.add_change(file.url, "it has cut answers, and input.allow_cut changed", sync)
    elif any(_cannot_be_finished(state, file) for state in states):
        comparison.dropped.append(file.url)
    else:
        comparison.kept.add(file.url)
        if following.has_changed(last_seen, file.origin):
            comparison.changed_parts.append(file)


def _cannot_be_finished(state: FileState, file: InputFile) -> bool:
    """Tells whether a part was unreadable, or was rewritten before all of it had been read."""
    if state.unreadable:
        return True
    return not state.fully_read and state.file.content_tag != file.content_tag


def _compare_file(
    comparison: _Comparison,
    state: FileState,
    file: InputFile | None,
    job: Job,
    latest: Snapshot,
    sync: bool,
) -> None:
    """`file` is None if the listing no longer has it."""
    url = state.file.url
    if file is None:
        difference = _removal(state, job.input)
    else:
        difference = _content_difference(state, file, job.input)
        if difference is None:
            difference = _reading_difference(state, file, job, latest)

    # An unreadable file is tried again if it may have been mended, or if that loses no rows.
    may_be_mended = difference is not None and difference.may_read_differently
    if state.unreadable and (may_be_mended or not state.windows or sync):
        comparison.dropped.append(url)
    elif difference:
        comparison.add_change(url, difference.cause, sync)
    elif state.is_place_lost:
        comparison.restarted.append(url)
    else:
        comparison.kept.add(listed_url(url))


def _removal(state: FileState, spec: InputSpec) -> _Difference | None:
    """Judges a file that the listing no longer has. Returns None if its rows may stay."""
    is_skipped_by_listing = spec.format != "document" and is_side_file(state.file.url)
    if is_skipped_by_listing and state.fully_read:
        return None
    if state.file.view:
        # A table's removed file may live on in a new one, whose rows would then run twice.
        return _Difference("no longer in its table, after a delete, update or compaction")
    if spec.allow_removed and state.fully_read:
        return None
    return _Difference("gone")


def _content_difference(state: FileState, file: InputFile, spec: InputSpec) -> _Difference | None:
    if unpacked(file.deleted) != unpacked(state.file.deleted):
        return _Difference("its table has deleted or replaced some of its rows")
    if file.content_tag == state.file.content_tag or _was_only_touched(state, file, spec):
        return None
    return _Difference("changed", may_read_differently=True)


def _was_only_touched(state: FileState, file: InputFile, spec: InputSpec) -> bool:
    """Reads the file, to hold each of its pieces against the stored digest."""
    if not state.digests or file.size != state.file.size:
        return False
    count = len(state.digests)
    return all(
        stored == digest(file, spec, index, count) for index, stored in enumerate(state.digests)
    )


def _reading_difference(
    state: FileState, file: InputFile, job: Job, latest: Snapshot
) -> _Difference | None:
    """Returns a difference if the job's settings now make other records of an unchanged file."""
    if not (state.windows or state.fully_read):  # none of it has been read
        return None
    old_spec = _spec_of(state.snapshot, latest, job.input)
    keys = changed_settings(old_spec, job.input)
    if keys and (state.unreadable or not reads_alike(job, file, old_spec)):
        cause = f"read otherwise, since {' and '.join(keys)} changed"
        return _Difference(cause, may_read_differently=True)
    return None


def _has_other_settings(snapshots: list[Snapshot], spec: InputSpec) -> bool:
    old_specs = (_spec_of(snapshot, snapshots[-1], spec) for snapshot in snapshots)
    return any(changed_settings(old_spec, spec) for old_spec in old_specs)


def _spec_of(snapshot: Snapshot, latest: Snapshot, spec: InputSpec) -> InputSpec:
    """Returns `spec` with the reading settings that have held for the snapshot's files so far."""
    format_, csv = reading_of(snapshot, latest)
    return spec.read_as(format_, csv, latest.allow_scanned_pages)
