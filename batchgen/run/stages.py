"""Leads the input through its stages, and asks for the replicas when tasks are near."""

import time
from typing import NamedTuple

from batchgen.errors import NoSpaceError
from batchgen.order import exchanges
from batchgen.results.summary import Stage
from batchgen.run.runner import Pipeline
from batchgen.spec.job import Job
from batchgen.state.documents import READING, Snapshot
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.preparation import WorkItemKey
from batchgen.storage.space import size_text

# Replicas are asked for this long before the first tasks are due: about what their start takes.
MODEL_START_S = 60.0
OTHER_START_S = 10.0
# Until a stage has shown its pace, it is taken to go as it would on one or two cores.
_SLOW_BYTES_PER_S = 30e6


class _Sample(NamedTuple):
    at: float
    share_done: float


class Stages:
    def __init__(
        self,
        job: Job,
        output: Output,
        ledger: Ledger,
        pipeline: Pipeline,
        *,
        reads_only: bool = False,
    ) -> None:
        self._output = output
        self._ledger = ledger
        self._pipeline = pipeline
        self._reads_only = reads_only
        self._preparation = ledger.preparation
        loads_model = job.engine.traits.loads_model or job.engine.command
        self._replica_start_s = MODEL_START_S if loads_model else OTHER_START_S
        self._started: set[WorkItemKey] = set()
        self._first_seen: dict[tuple[int, int], _Sample] = {}  # by snapshot and stage
        self._group_sizes: dict[int, list[float]] = {}  # by snapshot
        self.has_replicas = False
        self.current: Stage | None = None  # of the snapshot that is being ordered

    def advance(self) -> None:
        """Starts whatever is ready. Call it at first, and whenever manifests have arrived."""
        self._add_exchanges()
        unfinished = self._preparation.unfinished()
        stages = [self._stage(snapshot) for snapshot in unfinished if snapshot.order == "job"]
        self.current = stages[0] if stages else None
        self._start_replicas_if_due(unfinished)
        ready = [item for item in self._preparation.ready_items() if item.key not in self._started]
        if ready:
            self._started.update(item.key for item in ready)
            self._pipeline.prepare(ready)
        if self._preparation.is_done:
            self._pipeline.close_input()

    def explained(self, error: NoSpaceError) -> NoSpaceError:
        """Adds the room that the ordering needs: a compressed copy of the input, and the tasks."""
        for snapshot in self._preparation.unfinished():
            if snapshot.order == "job":
                manifests = self._preparation.of_stage(snapshot.number, READING)
                segments = [manifest.segment for manifest in manifests if manifest.segment]
                stored = sum(segment.ref.size for segment in segments)
                copy_bytes = stored / self._share_read(snapshot) if stored else snapshot.bytes
                return NoSpaceError(
                    f"{error}\nOrdering this job needs about {size_text(2 * copy_bytes)} in "
                    f"{self._output.url}/_state, and its results need room too."
                )
        return error

    def _add_exchanges(self) -> None:
        preparation = self._preparation
        for snapshot in preparation.awaiting_exchange():
            number = snapshot.number
            manifests = preparation.of_stage(number, preparation.stage_of(number))
            proposed = exchanges.next_exchange(number, preparation.exchanges.get(number), manifests)
            # If another run has stored one first, that one counts.
            preparation.add_exchange(self._output.add_exchange(proposed))

    def _start_replicas_if_due(self, unfinished: list[Snapshot]) -> None:
        if self.has_replicas or self._reads_only or not self._ledger.has_work:
            return
        if all(self._has_tasks_soon(snapshot) for snapshot in unfinished):
            self.has_replicas = True
            self._pipeline.start_replicas()

    def _has_tasks_soon(self, snapshot: Snapshot) -> bool:
        """Tells whether the snapshot's first tasks will be there by the time that a replica is."""
        if self._preparation.writes_tasks(snapshot):
            return True
        stage = self._stage(snapshot)
        if self._preparation.stage_of(snapshot.number) == READING and stage.share_done:
            windows = sum(1 for _ in self._preparation.of_stage(snapshot.number, READING))
            expected_segments = windows / stage.share_done
            if expected_segments > exchanges.MAX_SEGMENTS:
                return False  # a whole stage of merges will come before any task
        if stage.time_left_s is not None:
            return stage.time_left_s <= self._replica_start_s
        bytes_left = (1 - stage.share_done) * snapshot.bytes
        return bytes_left / _SLOW_BYTES_PER_S <= self._replica_start_s

    def _stage(self, snapshot: Snapshot) -> Stage:
        number = snapshot.number
        now = time.monotonic()
        if exchange := self._preparation.exchanges.get(number):
            merged = self._preparation.of_stage(number, exchange.stage)
            share = sum(manifest.stored_records for manifest in merged) / exchange.records
        else:
            share = self._share_read(snapshot)
        key = (number, self._preparation.stage_of(number))
        first = self._first_seen.setdefault(key, _Sample(now, share))
        gained = share - first.share_done
        return Stage(
            name="merging" if exchange else "reading",
            share_done=round(share, 4),
            time_left_s=round((now - first.at) * (1 - share) / gained) if gained > 0 else None,
        )

    def _share_read(self, snapshot: Snapshot) -> float:
        if snapshot.number not in self._group_sizes:
            self._group_sizes[snapshot.number] = _group_sizes(snapshot)
        sizes = self._group_sizes[snapshot.number]
        shares: dict[int, float] = {}  # by group
        for manifest in self._preparation.of_stage(snapshot.number, READING):
            shares[manifest.group] = max(shares.get(manifest.group, 0), manifest.share_read)
        return sum(sizes[group] * share for group, share in shares.items()) / sum(sizes)


def _group_sizes(snapshot: Snapshot) -> list[float]:
    """Returns each group's bytes. A file that is split has a group for each of its pieces."""
    sizes = []
    for group, files in enumerate(snapshot.groups):
        piece = snapshot.pieces.get(group)
        piece_count = piece.count if piece else 1
        sizes.append(sum(file.size for file in files) / piece_count)
    return sizes
