"""Works out from the manifests what is left to do between a job's input and its tasks.

Readers turn groups of files into tasks. If a snapshot is ordered as a whole, they write sorted
segments instead, and one or more exchanges follow. The merges of the last one write the tasks.

A *work item* is what one reader or one merge has to do. It is *open* until its last manifest is
stored, and a stage is open while any of its work items is.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchgen.state.documents import (
    COUNTING,
    READING,
    Cursor,
    Exchange,
    InputFile,
    Manifest,
    Piece,
    ReadingRules,
    Snapshot,
    reading_of,
)

WorkItemKey = tuple[int, int, int]  # the snapshot, the stage, and the group or merge


@dataclass(frozen=True)
class WorkItem:
    """Describes a work item. This class alone describes a merge; a reader has an `OpenGroup`."""

    snapshot: int
    stage: int
    group: int  # or the number of a merge
    window: int  # the number of the next window to make
    cursor: Cursor

    @property
    def key(self) -> WorkItemKey:
        return self.snapshot, self.stage, self.group


@dataclass(frozen=True)
class OpenGroup(WorkItem):
    """Describes a group of files that is still to be read, or a piece that is to be counted."""

    files: list[InputFile]
    piece: Piece | None
    format: str
    csv: dict[str, Any]
    snapshot_bytes: int
    orders_job: bool  # if so, the reader writes segments, and not tasks
    sample_fraction: float | None
    alias: str | None
    rules: ReadingRules


class _Position(NamedTuple):
    """Says where a work item resumes."""

    window: int
    cursor: Cursor


class Preparation:
    def __init__(self, snapshots: list[Snapshot], exchanges: list[Exchange]) -> None:
        self._snapshots = snapshots
        self.exchanges: dict[int, Exchange] = {}  # each snapshot's latest
        self.manifests: dict[
            WorkItemKey, dict[int, Manifest]
        ] = {}  # by work item, and then by window
        # The open work items: by snapshot and stage, and then by group.
        self._open: dict[tuple[int, int], dict[int, _Position]] = defaultdict(dict)
        self._new_bytes: Counter[tuple[int, int]] = Counter()  # by snapshot and stage
        for snapshot in snapshots:
            self._open_stage(snapshot.number, READING, range(len(snapshot.groups)))
            to_count = [group for group, piece in snapshot.pieces.items() if piece.needs_count]
            self._open_stage(snapshot.number, COUNTING, to_count)
        for exchange in exchanges:
            if exchange.snapshot <= len(snapshots):  # otherwise a newer run wrote it
                self.add_exchange(exchange)

    def add_exchange(self, exchange: Exchange) -> None:
        self.exchanges[exchange.snapshot] = exchange
        self._open_stage(exchange.snapshot, exchange.stage, range(len(exchange.merges)))

    def add_manifest(self, manifest: Manifest) -> bool:
        """Returns whether the manifest is new."""
        key = manifest.snapshot, manifest.stage, manifest.group
        windows = self.manifests.setdefault(key, {})
        if manifest.window in windows:
            return False
        windows[manifest.window] = manifest
        self._new_bytes[manifest.snapshot, manifest.stage] += manifest.new_bytes
        self._advance(key)
        return True

    def _advance(self, key: WorkItemKey) -> None:
        """Moves a work item on to its first missing window. Manifests may arrive in any order."""
        snapshot, stage, group = key
        windows = self.manifests[key]
        positions = self._open.get((snapshot, stage), {})
        while group in positions and positions[group].window in windows:
            manifest = windows[positions[group].window]
            if manifest.next is None:
                del positions[group]
            else:
                positions[group] = _Position(manifest.window + 1, manifest.next)
        if not positions:
            self._open.pop((snapshot, stage), None)

    @property
    def is_fully_read(self) -> bool:
        return all(stage > READING for _, stage in self._open)

    @property
    def is_done(self) -> bool:
        return not self._open and not self.awaiting_exchange()

    def is_open(self, snapshot: int, stage: int) -> bool:
        return (snapshot, stage) in self._open

    def cursor_of(self, snapshot: int, group: int) -> Cursor | None:
        """Returns where reading resumes in a group, or None if all of it has been read."""
        positions = self._open.get((snapshot, READING), {})
        return positions[group].cursor if group in positions else None

    def stage_of(self, snapshot: int) -> int:
        """Returns the latest stage that has begun."""
        return self.exchanges[snapshot].stage if snapshot in self.exchanges else READING

    def writes_tasks(self, snapshot: Snapshot) -> bool:
        """Tells whether the snapshot has reached its last stage."""
        if snapshot.order != "job":
            return True
        exchange = self.exchanges.get(snapshot.number)
        return exchange is not None and exchange.is_last

    def saving(self, snapshot: Snapshot) -> float | None:
        """Returns the share of the prompt text that ordering the whole job saved over windows.

        Returns None until the last merge has ended, and for a snapshot that is not ordered so.
        """
        number = snapshot.number
        stage = self.stage_of(number)
        before_merging = self._new_bytes[number, READING]
        if not before_merging or not self.writes_tasks(snapshot) or self.is_open(number, stage):
            return None
        after_merging = self._new_bytes[number, stage]
        return round(max(0, 1 - after_merging / before_merging), 4)

    def awaiting_exchange(self) -> list[Snapshot]:
        """Returns the snapshots that have finished a stage, and need another."""
        return [
            snapshot
            for snapshot in self._snapshots
            if not self.writes_tasks(snapshot)
            and not self.is_open(snapshot.number, self.stage_of(snapshot.number))
        ]

    def unfinished(self) -> list[Snapshot]:
        """Returns the snapshots that have tasks yet to be written."""
        open_numbers = {number for number, _ in self._open}
        return [
            snapshot
            for snapshot in self._snapshots
            if snapshot.number in open_numbers or not self.writes_tasks(snapshot)
        ]

    def of_stage(self, snapshot: int, stage: int) -> Iterator[Manifest]:
        for (item_snapshot, item_stage, _), windows in self.manifests.items():
            if item_snapshot == snapshot and item_stage == stage:
                yield from windows.values()

    def ready_items(self) -> list[WorkItem]:
        """Returns the open work items that wait for no other."""
        ready: list[WorkItem] = []
        for (number, stage), positions in self._open.items():
            if stage > READING:
                for merge, position in positions.items():
                    ready.append(WorkItem(number, stage, merge, position.window, position.cursor))
            else:
                ready += self._ready_groups(self._snapshots[number - 1], stage, positions)
        return ready

    def _ready_groups(
        self, snapshot: Snapshot, stage: int, positions: dict[int, _Position]
    ) -> Iterator[OpenGroup]:
        starts = piece_starts(snapshot.pieces, self._piece_counts(snapshot.number))
        format_, csv = reading_of(snapshot, self._snapshots[-1])
        for group, (window, cursor) in positions.items():
            piece = snapshot.pieces.get(group)
            if piece and stage == READING and window == 0:
                if group not in starts:  # it waits for the pieces before it to be counted
                    continue
                cursor = starts[group]
            yield OpenGroup(
                snapshot=snapshot.number,
                stage=stage,
                group=group,
                window=window,
                cursor=cursor,
                files=snapshot.groups[group],
                piece=piece,
                format=format_,
                csv=csv,
                snapshot_bytes=snapshot.bytes,
                orders_job=snapshot.order == "job",
                sample_fraction=snapshot.sample_fraction,
                alias=snapshot.alias,
                rules=snapshot.rules,
            )

    def _piece_counts(self, snapshot: int) -> dict[int, Cursor | None]:
        """Returns the counts by group, but none until every piece is counted.

        The waiting readers then start all at once, because each start of Ray Data is slow.
        """
        if self.is_open(snapshot, COUNTING):
            return {}
        return {manifest.group: manifest.counted for manifest in self.of_stage(snapshot, COUNTING)}

    def _open_stage(self, snapshot: int, stage: int, groups: Iterable[int]) -> None:
        """A run that was thought dead may have stored some of the stage's manifests already."""
        for group in groups:
            self._open[snapshot, stage][group] = _Position(0, Cursor())
            key = snapshot, stage, group
            if key in self.manifests:
                self._advance(key)


def piece_starts(pieces: dict[int, Piece], counts: dict[int, Cursor | None]) -> dict[int, Cursor]:
    """Returns where each piece's first record is. One that awaits an earlier count is left out."""
    starts: dict[int, Cursor] = {}
    for group, piece in sorted(pieces.items()):
        if piece.unit == "rows" or piece.index == 0:
            starts[group] = Cursor(row=piece.start)
            continue
        previous_start = starts.get(group - 1)
        previous_count = counts.get(group - 1)
        if previous_start and previous_count:
            starts[group] = Cursor(
                row=previous_start.row + previous_count.row,
                line=previous_start.line + previous_count.line,
                offset=previous_count.offset,
            )
    return starts
