"""Works out which steps are left between a job's input and its tasks, from their manifests.

Readers turn groups of files into tasks. If a snapshot is ordered as a whole, they write sorted
segments instead, and one or more exchanges follow. The merges of the last one write the tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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

StepKey = tuple[int, int, int]  # the snapshot, the stage, and the group or merge


@dataclass(frozen=True)
class Step:
    """Describes work for one Ray Data task. On its own it describes a merge."""

    snapshot: int
    stage: int
    group: int
    window: int  # the next one to make
    cursor: Cursor

    @property
    def key(self) -> StepKey:
        return self.snapshot, self.stage, self.group


@dataclass(frozen=True)
class OpenGroup(Step):
    """Describes a group of files that is still to be read, or a piece that is to be counted."""

    files: list[InputFile]
    piece: Piece | None
    format: str
    csv: dict[str, Any]
    snapshot_bytes: int
    orders_job: bool
    sample_fraction: float | None
    alias: str | None
    rules: ReadingRules


class Preparation:
    def __init__(self, snapshots: list[Snapshot], exchanges: list[Exchange]) -> None:
        self._snapshots = snapshots
        self.exchanges: dict[int, Exchange] = {}  # each snapshot's latest
        self.manifests: dict[StepKey, dict[int, Manifest]] = {}
        # For each snapshot and stage, the next window of each unfinished step, and where it starts.
        self._open: dict[tuple[int, int], dict[int, tuple[int, Cursor]]] = defaultdict(dict)
        self._new_bytes: Counter[tuple[int, int]] = Counter()  # by snapshot and stage
        for snapshot in snapshots:
            self._begin(snapshot.number, READING, range(len(snapshot.groups)))
            counted = (group for group, piece in snapshot.pieces.items() if piece.needs_count)
            self._begin(snapshot.number, COUNTING, counted)
        for exchange in exchanges:
            if exchange.snapshot <= len(snapshots):  # else it is a newer run's
                self.add_exchange(exchange)

    def add_exchange(self, exchange: Exchange) -> None:
        self.exchanges[exchange.snapshot] = exchange
        self._begin(exchange.snapshot, exchange.stage, range(len(exchange.merges)))

    def add_manifest(self, manifest: Manifest) -> bool:
        """Returns whether it is new."""
        windows = self.manifests.setdefault((manifest.snapshot, manifest.stage, manifest.group), {})
        if manifest.window in windows:
            return False
        windows[manifest.window] = manifest
        stage, group = (manifest.snapshot, manifest.stage), manifest.group
        self._new_bytes[stage] += manifest.new_bytes
        steps = self._open.get(stage, {})
        while group in steps and (reached := windows.get(steps[group][0])):
            if reached.next is None:
                del steps[group]
            else:
                steps[group] = reached.window + 1, reached.next
        if not steps:
            self._open.pop(stage, None)
        return True

    @property
    def is_fully_read(self) -> bool:
        return all(stage > READING for _, stage in self._open)

    @property
    def is_done(self) -> bool:
        return not self._open and not self.awaiting_exchange()

    def is_open(self, snapshot: int, stage: int) -> bool:
        return (snapshot, stage) in self._open

    def cursor_of(self, snapshot: int, group: int) -> Cursor | None:
        """Returns where reading goes on in a group, or None if it has been read."""
        return self._open.get((snapshot, READING), {}).get(group, (0, None))[1]

    def stage_of(self, snapshot: int) -> int:
        """Returns the latest stage that has begun."""
        return self.exchanges[snapshot].stage if snapshot in self.exchanges else READING

    def writes_tasks(self, snapshot: Snapshot) -> bool:
        """Tells whether the snapshot has reached its last stage."""
        exchange = self.exchanges.get(snapshot.number)
        return snapshot.order != "job" or bool(exchange and exchange.is_last)

    def saving(self, snapshot: Snapshot) -> float | None:
        """Returns the share of the windows' new text that merging removed, once it has ended."""
        last = snapshot.number, self.stage_of(snapshot.number)
        in_windows = self._new_bytes[snapshot.number, READING]
        if not in_windows or not self.writes_tasks(snapshot) or self.is_open(*last):
            return None
        return round(max(0, 1 - self._new_bytes[last] / in_windows), 4)

    def awaiting_exchange(self) -> list[Snapshot]:
        return [
            snapshot
            for snapshot in self._snapshots
            if not self.writes_tasks(snapshot)
            and not self.is_open(snapshot.number, self.stage_of(snapshot.number))
        ]

    def unfinished(self) -> list[Snapshot]:
        numbers = {number for number, _ in self._open}
        return [s for s in self._snapshots if s.number in numbers or not self.writes_tasks(s)]

    def of_stage(self, snapshot: int, stage: int) -> Iterator[Manifest]:
        for key, windows in self.manifests.items():
            if key[:2] == (snapshot, stage):
                yield from windows.values()

    def ready_steps(self) -> list[Step]:
        """Returns the unfinished steps that wait for no other."""
        found: list[Step] = []
        for (number, stage), steps in self._open.items():
            if stage > READING:
                found += (Step(number, stage, merge, *at) for merge, at in steps.items())
            else:
                found += self._ready_groups(self._snapshots[number - 1], stage, steps)
        return found

    def _ready_groups(
        self, snapshot: Snapshot, stage: int, steps: dict[int, tuple[int, Cursor]]
    ) -> Iterator[OpenGroup]:
        counts = {}
        if not self.is_open(snapshot.number, COUNTING):  # all at once, since Ray Data starts slowly
            counts = {m.group: m.counted for m in self.of_stage(snapshot.number, COUNTING)}
        starts = piece_starts(snapshot.pieces, counts)
        reading = (
            *reading_of(snapshot, self._snapshots[-1]),
            snapshot.bytes,
            snapshot.order == "job",
        )
        for group, (window, cursor) in steps.items():
            piece = snapshot.pieces.get(group)
            start = starts.get(group) if piece and stage == READING and not window else cursor
            if start:
                files = snapshot.groups[group]
                yield OpenGroup(
                    snapshot.number,
                    stage,
                    group,
                    window,
                    start,
                    files,
                    piece,
                    *reading,
                    snapshot.sample_fraction,
                    snapshot.alias,
                    snapshot.rules,
                )

    def _begin(self, snapshot: int, stage: int, groups: Iterable[int]) -> None:
        for group in groups:
            self._open[snapshot, stage][group] = 0, Cursor()


def piece_starts(pieces: dict[int, Piece], counts: dict[int, Cursor | None]) -> dict[int, Cursor]:
    """Returns where each piece's first record is, as far as the pieces before it are counted."""
    starts: dict[int, Cursor] = {}
    for group, piece in sorted(pieces.items()):
        if piece.unit == "rows" or piece.index == 0:
            starts[group] = Cursor(row=piece.start)
        elif (before := starts.get(group - 1)) and (held := counts.get(group - 1)):
            starts[group] = Cursor(0, before.row + held.row, before.line + held.line, held.offset)
    return starts
