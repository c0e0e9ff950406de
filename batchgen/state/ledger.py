"""Works out what is done and what is left, from snapshots, manifests, rounds and parts."""

import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import msgspec

from batchgen.records import Status
from batchgen.state import dropped_answers, parts, upgrade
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


@dataclass(frozen=True)
class FileState:
    """Describes a file that is part of the job now."""

    file: InputFile
    snapshot: Snapshot
    windows: list[Manifest]  # those that hold its records
    fully_read: bool
    unreadable: str | None
    digests: list[str]  # one for each piece, if it has been read to its end
    is_place_lost: bool = False  # it is half read, and reading cannot go on where it stopped


class Ledger:
    """Its memory grows with files and tasks, never with records."""

    def __init__(self, output: Output, known: dict[str, PartInfo] | None = None) -> None:
        """`known` parts are not read again, unless they have changed."""
        self._output = output
        self.snapshots = output.read_all(output.snapshots, Snapshot)
        self.rounds = output.read_all(output.rounds, Round)
        self.scope = _scope(self.snapshots, self.rounds, output.read_job())
        self.origins = _origins(self.snapshots)  # of other jobs' parts, as last seen
        self.parts = self._read_parts(known or self._cached_parts())
        self.preparation = Preparation(self.snapshots, output.read_all(output.exchanges, Exchange))
        self.pending: dict[str, TaskRef] = {}
        self.stale: dict[str, TaskRef] = {}  # parts that may hold rows which have been dropped
        self._records: Counter[int] = Counter()  # by snapshot
        self._tally: Tally | None = None
        self.other_models = self.without_items = 0
        # For each snapshot, the latest one that dropped any of its files.
        self._last_drop = {
            snapshot.number: max(
                (self.scope.last_drop(file.url) for files in snapshot.groups for file in files),
                default=0,
            )
            for snapshot in self.snapshots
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
        return _scope(self.snapshots[: snapshot - 1], [], None)

    def add_manifest(self, manifest: Manifest) -> None:
        is_newer_runs = manifest.snapshot > len(self.snapshots)
        if is_newer_runs or not self.preparation.add_manifest(manifest):
            return
        self.other_models += manifest.other_models
        # A merge's tasks may hold records of any of the snapshot's files.
        last_drop = self._last_drop[manifest.snapshot] if manifest.stage > READING else 0
        for index, count in manifest.records.items():
            url = self.snapshots[manifest.snapshot - 1].groups[manifest.group][index].url
            last_drop = max(last_drop, self.scope.last_drop(url))
            if not self.scope.drops(url, manifest.snapshot):
                self._records[manifest.snapshot] += count
        for index, count in manifest.without_items.items():
            url = self.snapshots[manifest.snapshot - 1].groups[manifest.group][index].url
            self.without_items += 0 if self.scope.drops(url, manifest.snapshot) else count
        for task in manifest.tasks:
            if self._needs_engine(task.name):
                self.pending[task.name] = task
            elif self.parts[task.name].snapshot < last_drop:
                self.stale[task.name] = task

    def add_part(self, task: str, info: PartInfo) -> None:
        if task in self.parts:
            self._tally = None
        elif self._tally:
            self._tally.add(info.tally)
        self.parts[task] = info
        if not self._needs_engine(task):
            self.pending.pop(task, None)

    def catch_up(self) -> None:
        """Learn of parts that nobody reported."""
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
        snapshots: dict[int, Tally] = {}
        for name, info in self.parts.items():
            if info.tally.records:
                snapshots.setdefault(snapshot_of(name), Tally()).add(info.tally)
        return snapshots[max(snapshots)] if snapshots else Tally()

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
        try:
            summary = msgspec.json.decode(self._output.storage.read(self._output.summary) or b"")
        except msgspec.DecodeError:
            return False
        return summary.get("exit_code") in (0, 3) and not (self.has_work or self.stale)

    def files(self) -> Iterator[FileState]:
        for snapshot in self.snapshots:
            states = (
                state
                for group in range(len(snapshot.groups))
                for state in self._files_of(snapshot, group)
                if not self.scope.drops(state.file.url, snapshot.number)
            )
            for _, pieces in itertools.groupby(states, lambda state: state.file.url):
                yield _joined(list(pieces))

    def with_answers(self, urls: Collection[str]) -> list[str]:
        """Returns those of the files that have an `ok` row, or may have one in a journal."""
        snapshots = {state.snapshot.number for state in self.files() if state.file.url in urls}
        if any(task.snapshot in snapshots for task in self.pending.values()):
            return list(urls)
        answered: set[str] = set()
        for name, part in self.parts.items():
            if snapshot_of(name) in snapshots and part.tally.ok and not answered.issuperset(urls):
                rows = parts.read_rows(self._output, name, ["source", "status"])
                sources = rows["source"].filter(parts.is_status(rows, Status.OK))
                answered.update(sources.unique().to_pylist())
        return [url for url in urls if url in answered]

    def windows(self) -> Iterator[Manifest]:
        for windows in self.preparation.manifests.values():
            yield from windows.values()

    def _files_of(self, snapshot: Snapshot, group: int) -> Iterator[FileState]:
        cursor = self.preparation.cursor_of(snapshot.number, group)
        numbered = self.preparation.manifests.get((snapshot.number, READING, group), {})
        windows = [manifest for _, manifest in sorted(numbered.items())]
        unreadable = {n: why for m in windows for n, why in m.unreadable.items()}
        digests = {n: [digest] for m in windows for n, digest in m.digests.items()}
        for n, file in enumerate(snapshot.groups[group]):
            holding = [manifest for manifest in windows if n in manifest.records]
            read = (cursor is None or n < cursor.file) and n not in unreadable
            is_lost = bool(cursor and cursor.file == n and upgrade.is_place_lost(file, cursor))
            yield FileState(
                file, snapshot, holding, read, unreadable.get(n), digests.get(n, []), is_lost
            )

    def _recount(self) -> None:
        """No manifest knows how many records a change has dropped. The rewritten parts do."""
        counts: Counter[int] = Counter()
        for task in (task for manifest in self.windows() for task in manifest.tasks):
            part = self.parts.get(task.name)
            counts[task.snapshot] += part.tally.records if part else task.records
        unfinished = {snapshot.number for snapshot in self.preparation.unfinished()}
        for number in counts.keys() - unfinished:
            self._records[number] = counts[number]

    def _needs_engine(self, task: str) -> bool:
        return task not in self.parts or self.scope.reopens(task, self.parts[task].round)

    def _cached_parts(self) -> dict[str, PartInfo]:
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
    dropped = {url: snapshot.number for snapshot in snapshots for url in snapshot.dropped}
    changes: dict[str, dict[int, Change]] = {}
    for snapshot in snapshots:
        for url, change in snapshot.changes.items():
            if change.dropped:
                changes.setdefault(url, {})[snapshot.number] = change
    has_scores = state is None or state.has_scores
    return Scope(len(snapshots), dropped, rounds[-1] if rounds else None, changes, has_scores)


def _origins(snapshots: list[Snapshot]) -> dict[str, Origin]:
    found: dict[str, Origin] = {}
    for snapshot in snapshots:
        for url in snapshot.dropped:
            found.pop(url, None)
        found |= {file.url: file.origin for g in snapshot.groups for file in g if file.origin}
        found |= {url: change.origin for url, change in snapshot.changes.items()}
    return found


def _joined(pieces: list[FileState]) -> FileState:
    digests = [digest for piece in pieces for digest in piece.digests]
    return FileState(
        pieces[0].file,
        pieces[0].snapshot,
        [manifest for piece in pieces for manifest in piece.windows],
        all(piece.fully_read for piece in pieces),
        next((piece.unreadable for piece in pieces if piece.unreadable), None),
        digests if len(digests) == len(pieces) and all(digests) else [],
        any(piece.is_place_lost for piece in pieces),
    )


def save_tallies(output: Output, infos: dict[str, PartInfo]) -> None:
    """Stores a cache that spares the next run from reading every part's footer."""
    data = gzip.compress(msgspec.json.encode(infos), compresslevel=1)
    output.storage.put(output.tallies, data + b"\0")  # some stores trim a last \r
