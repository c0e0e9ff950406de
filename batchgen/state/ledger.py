"""Works out what is done and what is left, from snapshots, manifests, rounds and parts."""

import gzip
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import msgspec

from batchgen.records import Status
from batchgen.state import dropped_answers, parts, upgrade
from batchgen.state.cascade import Answered, read_cascade
from batchgen.state.documents import (
    READING,
    Change,
    Exchange,
    InputFile,
    JobState,
    Manifest,
    Origin,
    Round,
    Scope,
    Snapshot,
    TaskRef,
    snapshot_of,
)
from batchgen.state.output import Output
from batchgen.state.preparation import Preparation
from batchgen.state.tally import PartInfo, Tally
from batchgen.storage.base import in_parallel

_FINISHED_EXIT_CODES = (0, 3)  # with either, every record has a result


@dataclass(frozen=True)
class FileState:
    """Describes a file that is part of the job now."""

    file: InputFile
    snapshot: Snapshot
    windows: list[Manifest]  # the manifests of the windows that hold its records
    fully_read: bool
    unreadable: str | None  # the cause, if it could not be read
    digests: list[str]  # one for each piece, if it has been read to its end
    is_place_lost: bool = False  # it is half read, and reading cannot go on where it stopped


class Ledger:
    """Holds a job's progress. Its memory grows with files and tasks, never with records."""

    def __init__(self, output: Output, known: dict[str, PartInfo] | None = None) -> None:
        """The footers of the `known` parts are not read again, unless the parts have changed."""
        self._output = output
        self.snapshots = output.read_all(output.snapshots, Snapshot)
        self.rounds = output.read_all(output.rounds, Round)
        state = output.read_job()
        self.scope = _scope(self.snapshots, self.rounds, state)
        self.cascade = read_cascade(output, state)
        self.origins = _origins(self.snapshots)  # of other jobs' parts, as last seen
        self.parts = self._read_parts(known or self._cached_parts())
        self.preparation = Preparation(self.snapshots, output.read_all(output.exchanges, Exchange))
        self.pending: dict[str, TaskRef] = {}  # tasks that need an engine
        self.stale: dict[str, TaskRef] = {}  # parts that may hold rows which have been dropped
        self._records: Counter[int] = Counter()  # by snapshot
        self._tally: Tally | None = None  # of all the parts; None until it is asked for
        self.other_models = 0
        self.without_items = 0
        self._last_drop = {
            snapshot.number: _last_drop_of(snapshot, self.scope) for snapshot in self.snapshots
        }
        for folder in (output.manifests, output.merges):
            for manifest in output.read_all(folder, Manifest):
                self.add_manifest(manifest)
        if self.scope.changes:
            self._recount()

    @property
    def total_records(self) -> int:
        return self._records.total()

    @property
    def has_dropped_answers(self) -> bool:
        return dropped_answers.exist(self._output)

    def scope_before(self, snapshot: int) -> Scope:
        """Says which rows counted until that snapshot was added."""
        return _scope(self.snapshots[: snapshot - 1], rounds=[], state=None)

    def add_manifest(self, manifest: Manifest) -> None:
        if manifest.snapshot > len(self.snapshots):  # a newer run wrote it
            return
        if not self.preparation.add_manifest(manifest):  # it is known already
            return
        self._count_records(manifest)
        last_drop = self._last_drop_in(manifest)
        for task in manifest.tasks:
            if self._needs_engine(task.name):
                self.pending[task.name] = task
            elif self.parts[task.name].snapshot < last_drop:
                self.stale[task.name] = task

    def _count_records(self, manifest: Manifest) -> None:
        self.other_models += manifest.other_models
        for index, count in manifest.records.items():
            if not self.scope.drops(self._file_url(manifest, index), manifest.snapshot):
                self._records[manifest.snapshot] += count
        for index, count in manifest.without_items.items():
            if not self.scope.drops(self._file_url(manifest, index), manifest.snapshot):
                self.without_items += count

    def _last_drop_in(self, manifest: Manifest) -> int:
        """Returns the latest snapshot that may have dropped records of the manifest's tasks."""
        if manifest.stage > READING:  # a merge may hold records of any of the snapshot's files
            return self._last_drop[manifest.snapshot]
        urls = (self._file_url(manifest, index) for index in manifest.records)
        return max(map(self.scope.last_drop, urls), default=0)

    def _file_url(self, manifest: Manifest, index: int) -> str:
        snapshot = self.snapshots[manifest.snapshot - 1]
        return snapshot.groups[manifest.group][index].url

    def add_part(self, task: str, info: PartInfo) -> None:
        if task in self.parts:
            self._tally = None  # the replaced part's counts cannot be taken out again
        elif self._tally is not None:
            self._tally.add(info.tally)
        self.parts[task] = info
        if not self._needs_engine(task):
            self.pending.pop(task, None)

    def catch_up(self) -> None:
        """Lists the parts again, to learn of those that nobody reported."""
        for name, info in self._read_parts(self.parts).items():
            if info is not self.parts.get(name):
                self.add_part(name, info)

    @property
    def tally(self) -> Tally:
        if self._tally is None:
            self._tally = Tally.sum(self.parts[name].tally for name in sorted(self.parts))
        return self._tally

    def latest_snapshot_tally(self) -> Tally:
        """Returns the counts for the files that were added last."""
        by_snapshot: dict[int, Tally] = defaultdict(Tally)
        for name, info in self.parts.items():
            if info.tally.records:
                by_snapshot[snapshot_of(name)].add(info.tally)
        return by_snapshot[max(by_snapshot)] if by_snapshot else Tally()

    def labelled_ahead(self) -> Iterator[tuple[str, Answered]]:
        """Yields each task that has no part yet, and a cascade's answers in its journal."""
        if self.cascade is None:
            return
        for labelling in self.cascade.labellings.values():
            for name in labelling.tasks.keys() - self.parts.keys():
                yield name, labelling.tasks[name]

    def left_in_round(self) -> int:
        """Returns how many rows the latest round has yet to replace."""
        selected = self.scope.round.tasks if self.scope.round else {}
        return sum(selected[name] for name in selected.keys() & self.pending.keys())

    def bytes_left(self) -> float:
        """Estimates how much of the input has yet to be read or answered."""
        unread = self.preparation.unfinished()
        size: float = sum(snapshot.bytes for snapshot in unread)
        unread_numbers = {snapshot.number for snapshot in unread}
        for task in self.pending.values():
            if task.snapshot not in unread_numbers:
                share = task.records / max(task.records, self._records[task.snapshot])
                size += share * self.snapshots[task.snapshot - 1].bytes
        return size

    @property
    def has_work(self) -> bool:
        return bool(self.pending) or not self.preparation.is_done

    def is_finished(self) -> bool:
        """Tells whether the latest run ended with a result for every record."""
        data = self._output.storage.read(self._output.summary) or b""
        try:
            summary = msgspec.json.decode(data)
        except msgspec.DecodeError:
            return False
        if summary.get("exit_code") not in _FINISHED_EXIT_CODES:
            return False
        return not self.has_work and not self.stale

    def files(self) -> Iterator[FileState]:
        """Yields the files that have not been dropped. A file's pieces are joined into one."""
        for snapshot in self.snapshots:
            states = self._files_in(snapshot)
            for _, pieces in itertools.groupby(states, key=lambda state: state.file.url):
                yield _join_pieces(list(pieces))

    def with_answers(self, urls: Collection[str]) -> list[str]:
        """Returns those of the files that have an `ok` row, or may have one in a journal."""
        snapshots = {state.snapshot.number for state in self.files() if state.file.url in urls}
        if any(task.snapshot in snapshots for task in self.pending.values()):
            return list(urls)
        answered: set[str] = set()
        for name, part in self.parts.items():
            if snapshot_of(name) in snapshots and part.tally.ok:
                rows = parts.read_rows(self._output, name, ["source", "status"])
                sources = rows["source"].filter(parts.is_status(rows, Status.OK))
                answered.update(sources.unique().to_pylist())
                if answered.issuperset(urls):
                    break
        return [url for url in urls if url in answered]

    def windows(self) -> Iterator[Manifest]:
        for windows in self.preparation.manifests.values():
            yield from windows.values()

    def tasks(self) -> Iterator[TaskRef]:
        for manifest in self.windows():
            yield from manifest.tasks

    def _files_in(self, snapshot: Snapshot) -> Iterator[FileState]:
        for group in range(len(snapshot.groups)):
            for state in self._files_in_group(snapshot, group):
                if not self.scope.drops(state.file.url, snapshot.number):
                    yield state

    def _files_in_group(self, snapshot: Snapshot, group: int) -> Iterator[FileState]:
        cursor = self.preparation.cursor_of(snapshot.number, group)
        by_number = self.preparation.manifests.get((snapshot.number, READING, group), {})
        windows = [by_number[number] for number in sorted(by_number)]
        unreadable: dict[int, str] = {}
        digests: dict[int, list[str]] = {}
        for manifest in windows:
            unreadable |= manifest.unreadable
            for index, digest in manifest.digests.items():
                digests[index] = [digest]
        for index, file in enumerate(snapshot.groups[group]):
            is_behind_cursor = cursor is None or index < cursor.file
            is_place_lost = False
            if cursor is not None and index == cursor.file:
                is_place_lost = upgrade.is_place_lost(file, cursor)
            yield FileState(
                file=file,
                snapshot=snapshot,
                windows=[manifest for manifest in windows if index in manifest.records],
                fully_read=is_behind_cursor and index not in unreadable,
                unreadable=unreadable.get(index),
                digests=digests.get(index, []),
                is_place_lost=is_place_lost,
            )

    def _recount(self) -> None:
        """Takes the counts from the parts, since no manifest knows what a change has dropped."""
        counts: Counter[int] = Counter()
        for task in self.tasks():
            part = self.parts.get(task.name)
            counts[task.snapshot] += part.tally.records if part else task.records
        unfinished = {snapshot.number for snapshot in self.preparation.unfinished()}
        for number in counts.keys() - unfinished:
            self._records[number] = counts[number]

    def _needs_engine(self, task: str) -> bool:
        return task not in self.parts or self.scope.reopens(task, self.parts[task].round)

    def _cached_parts(self) -> dict[str, PartInfo]:
        """Returns what `save_tallies` stored, or nothing if that is missing or damaged."""
        data = self._output.storage.read(self._output.tallies) or b""
        try:
            return msgspec.json.decode(gzip.decompress(data), type=dict[str, PartInfo])
        except (msgspec.DecodeError, OSError, EOFError, zlib.error):
            return {}

    def _read_parts(self, cached: dict[str, PartInfo]) -> dict[str, PartInfo]:
        entries = parts.list_parts(self._output)
        known = {
            name: cached[name]
            for name, entry in entries.items()
            if name in cached and cached[name].version == entry.version
        }
        unknown = [name for name in entries if name not in known]
        infos = in_parallel(lambda name: parts.read_info(self._output, entries[name]), unknown)
        return known | dict(zip(unknown, infos, strict=True))


def _scope(snapshots: list[Snapshot], rounds: list[Round], state: JobState | None) -> Scope:
    dropped: dict[str, int] = {}
    changes: dict[str, dict[int, Change]] = {}
    for snapshot in snapshots:
        for url in snapshot.dropped:
            dropped[url] = snapshot.number
        for url, change in snapshot.changes.items():
            if change.dropped:
                changes.setdefault(url, {})[snapshot.number] = change
    return Scope(
        snapshot=len(snapshots),
        dropped=dropped,
        round=rounds[-1] if rounds else None,
        changes=changes,
        has_scores=state is None or state.has_scores,
        cheap_model=state.settings.get("cascade.model") if state else None,
    )


def _last_drop_of(snapshot: Snapshot, scope: Scope) -> int:
    """Returns the latest snapshot that dropped rows of any of this one's files, or 0."""
    files = itertools.chain.from_iterable(snapshot.groups)
    return max((scope.last_drop(file.url) for file in files), default=0)


def _origins(snapshots: list[Snapshot]) -> dict[str, Origin]:
    origins: dict[str, Origin] = {}
    for snapshot in snapshots:
        for url in snapshot.dropped:
            origins.pop(url, None)
        for file in itertools.chain.from_iterable(snapshot.groups):
            if file.origin:
                origins[file.url] = file.origin
        for url, change in snapshot.changes.items():
            origins[url] = change.origin
    return origins


def _join_pieces(pieces: list[FileState]) -> FileState:
    digests = [digest for piece in pieces for digest in piece.digests]
    if len(digests) != len(pieces) or not all(digests):
        digests = []  # they are of use only if every piece has one
    causes = (piece.unreadable for piece in pieces if piece.unreadable)
    return FileState(
        file=pieces[0].file,
        snapshot=pieces[0].snapshot,
        windows=[manifest for piece in pieces for manifest in piece.windows],
        fully_read=all(piece.fully_read for piece in pieces),
        unreadable=next(causes, None),
        digests=digests,
        is_place_lost=any(piece.is_place_lost for piece in pieces),
    )


def save_tallies(output: Output, infos: dict[str, PartInfo]) -> None:
    """Stores a cache that spares the next run from reading every part's footer."""
    data = gzip.compress(msgspec.json.encode(infos), compresslevel=1)
    # Some stores trim a final \r, so the data ends in a zero byte, which gzip ignores.
    output.storage.put(output.tallies, data + b"\0")
