"""Works out what is done and what is left, from snapshots, manifests, rounds and parts."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from batchgen.state import parts
from batchgen.state.documents import Cursor, InputFile, Manifest, Round, Scope, Snapshot, TaskRef
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo, Tally
from batchgen.storage.base import in_parallel


@dataclass(frozen=True)
class FileState:
    """Describes a file that is part of the job now."""

    file: InputFile
    windows: list[Manifest]  # those that hold its records
    fully_read: bool
    unreadable: str | None
    digest: str | None


@dataclass(frozen=True)
class OpenGroup:
    """Describes a group of files with windows still to be prepared."""

    snapshot: int
    group: int
    window: int
    cursor: Cursor
    files: list[InputFile]
    format: str
    csv: dict[str, Any]
    snapshot_bytes: int


class Ledger:
    """Its memory grows with files and tasks, never with records."""

    def __init__(self, output: Output, known: dict[str, PartInfo] | None = None) -> None:
        """`known` parts are not read again, unless they have changed."""
        self._output = output
        self.snapshots = output.read_all(output.snapshots, Snapshot)
        self.rounds = output.read_all(output.rounds, Round)
        dropped = {url: snapshot.number for snapshot in self.snapshots for url in snapshot.dropped}
        self.scope = Scope(len(self.snapshots), dropped, self.rounds[-1] if self.rounds else None)
        self.parts = self._read_parts(known or self._cached_parts())
        self.manifests: dict[tuple[int, int], dict[int, Manifest]] = {}
        self.pending: dict[str, TaskRef] = {}
        self.stale: dict[str, TaskRef] = {}  # parts that hold rows of dropped files
        self.total_records = 0
        self._tally: Tally | None = None
        self.other_models = 0
        # The next window of each group that has one, and where it starts.
        self._open = {
            (snapshot.number, group): (0, Cursor())
            for snapshot in self.snapshots
            for group in range(len(snapshot.groups))
        }
        for manifest in output.read_all(output.manifests, Manifest):
            self.add_manifest(manifest)

    def add_manifest(self, manifest: Manifest) -> None:
        if manifest.snapshot > len(self.snapshots):  # a newer run's
            return
        key = manifest.snapshot, manifest.group
        windows = self.manifests.setdefault(key, {})
        if manifest.window in windows:
            return
        windows[manifest.window] = manifest
        self.other_models += manifest.other_models
        while key in self._open and (reached := windows.get(self._open[key][0])):
            if reached.next is None:
                del self._open[key]
            else:
                self._open[key] = reached.window + 1, reached.next
        files = self.snapshots[manifest.snapshot - 1].groups[manifest.group]
        last_drop = 0
        for index, count in manifest.records.items():
            if self.scope.drops(files[index].url, manifest.snapshot):
                last_drop = max(last_drop, self.scope.dropped[files[index].url])
            else:
                self.total_records += count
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
        snapshots: dict[str, Tally] = {}
        for name, info in self.parts.items():
            if info.tally.records:
                snapshots.setdefault(name.partition("-")[0], Tally()).add(info.tally)
        return snapshots[max(snapshots, key=int)] if snapshots else Tally()

    def left_in_round(self) -> int:
        """Returns how many rows the latest round has yet to replace."""
        selected = self.scope.round.tasks if self.scope.round else {}
        return sum(selected[name] for name in selected.keys() & self.pending.keys())

    def open_groups(self) -> list[OpenGroup]:
        found = []
        for (number, group), (window, cursor) in self._open.items():
            snapshot = self.snapshots[number - 1]
            reading = (snapshot.groups[group], snapshot.format, snapshot.csv, snapshot.bytes)
            found.append(OpenGroup(number, group, window, cursor, *reading))
        return found

    @property
    def is_fully_read(self) -> bool:
        return not self._open

    @property
    def has_work(self) -> bool:
        return bool(self.pending or self._open)

    def files(self) -> Iterator[FileState]:
        for snapshot in self.snapshots:
            for group, files in enumerate(snapshot.groups):
                _, cursor = self._open.get((snapshot.number, group), (0, None))
                windows = [
                    m for _, m in sorted(self.manifests.get((snapshot.number, group), {}).items())
                ]
                unreadable = {n: why for m in windows for n, why in m.unreadable.items()}
                digests = {n: digest for m in windows for n, digest in m.digests.items()}
                for n, file in enumerate(files):
                    if not self.scope.drops(file.url, snapshot.number):
                        holding = [manifest for manifest in windows if n in manifest.records]
                        read = (cursor is None or n < cursor.file) and n not in unreadable
                        yield FileState(file, holding, read, unreadable.get(n), digests.get(n))

    def windows(self) -> Iterator[Manifest]:
        for windows in self.manifests.values():
            yield from windows.values()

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


def save_tallies(output: Output, infos: dict[str, PartInfo]) -> None:
    """Stores a cache that spares the next run from reading every part's footer."""
    data = gzip.compress(msgspec.json.encode(infos), compresslevel=1)
    output.storage.put(output.tallies, data + b"\0")  # some stores trim a last \r
