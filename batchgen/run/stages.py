"""Leads the input through its stages, and asks for the replicas when tasks are near."""

import time

from batchgen.errors import NoSpaceError
from batchgen.order import exchanges
from batchgen.results.summary import Stage
from batchgen.run.runner import Pipeline
from batchgen.spec.job import Job
from batchgen.state.documents import READING, Snapshot
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.preparation import StepKey
from batchgen.storage.space import size_text

# Replicas are asked for this long before the first tasks are due: about what their start takes.
MODEL_START_S = 60.0
OTHER_START_S = 10.0
# Until a stage has shown its pace, it is taken to go as it would on one or two cores.
_SLOW_BYTES_PER_S = 30e6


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
        self._reads_only = reads_only
        self._output, self._ledger, self._pipeline = output, ledger, pipeline
        self._preparation = ledger.preparation
        loads_model = job.engine.traits.loads_model or job.engine.command
        self._start_s = MODEL_START_S if loads_model else OTHER_START_S
        self._started: set[StepKey] = set()
        self._began: dict[tuple[int, int], tuple[float, float]] = {}  # when, and at what share
        self._sizes: dict[int, list[float]] = {}
        self.has_replicas = False
        self.current: Stage | None = None  # of the snapshot that is being ordered

    def advance(self) -> None:
        """Starts whatever is ready. Call it at first, and whenever manifests have arrived."""
        preparation = self._preparation
        for number in (snapshot.number for snapshot in preparation.awaiting_exchange()):
            done = preparation.of_stage(number, preparation.stage_of(number))
            mine = exchanges.next_exchange(number, preparation.exchanges.get(number), done)
            preparation.add_exchange(self._output.add_exchange(mine))
        unfinished = preparation.unfinished()
        stages = [self._stage(snapshot) for snapshot in unfinished if snapshot.order == "job"]
        self.current = stages[0] if stages else None
        is_needed = self._ledger.has_work and not (self.has_replicas or self._reads_only)
        if is_needed and all(map(self._is_due, unfinished)):
            self.has_replicas = True
            self._pipeline.start_replicas()
        if steps := [step for step in preparation.ready_steps() if step.key not in self._started]:
            self._started.update(step.key for step in steps)
            self._pipeline.prepare(steps)
        if preparation.is_done:
            self._pipeline.close_input()

    def explained(self, error: NoSpaceError) -> NoSpaceError:
        """Adds what the ordering needs: a compressed copy of the input, and then the tasks."""
        for snapshot in self._preparation.unfinished():
            if snapshot.order == "job":
                read = self._preparation.of_stage(snapshot.number, READING)
                stored = sum(manifest.segment.ref.size for manifest in read if manifest.segment)
                copy = stored / self._share_read(snapshot) if stored else snapshot.bytes
                return NoSpaceError(
                    f"{error}\nOrdering this job needs about {size_text(2 * copy)} in "
                    f"{self._output.url}/_state, and its results need room too."
                )
        return error

    def _is_due(self, snapshot: Snapshot) -> bool:
        """Tells whether the snapshot's first tasks will be there by the time that a replica is."""
        if self._preparation.writes_tasks(snapshot):
            return True
        stage, number = self._stage(snapshot), snapshot.number
        if self._preparation.stage_of(number) == READING and stage.share_done:
            windows = sum(1 for _ in self._preparation.of_stage(number, READING))
            if windows / stage.share_done > exchanges.MAX_SEGMENTS:  # a whole stage lies between
                return False
        guess = (1 - stage.share_done) * snapshot.bytes / _SLOW_BYTES_PER_S
        return (guess if stage.time_left_s is None else stage.time_left_s) <= self._start_s

    def _stage(self, snapshot: Snapshot) -> Stage:
        number, now = snapshot.number, time.monotonic()
        if exchange := self._preparation.exchanges.get(number):
            merged = self._preparation.of_stage(number, exchange.stage)
            share = sum(manifest.stored_records for manifest in merged) / exchange.records
        else:
            share = self._share_read(snapshot)
        key = number, self._preparation.stage_of(number)
        began_at, began_with = self._began.setdefault(key, (now, share))
        gained = share - began_with
        return Stage(
            name="merging" if exchange else "reading",
            share_done=round(share, 4),
            time_left_s=round((now - began_at) * (1 - share) / gained) if gained > 0 else None,
        )

    def _share_read(self, snapshot: Snapshot) -> float:
        if snapshot.number not in self._sizes:
            counts = {group: piece.count for group, piece in snapshot.pieces.items()}
            self._sizes[snapshot.number] = [
                sum(file.size for file in files) / counts.get(group, 1)
                for group, files in enumerate(snapshot.groups)
            ]
        sizes, shares = self._sizes[snapshot.number], dict[int, float]()
        for manifest in self._preparation.of_stage(snapshot.number, READING):
            shares[manifest.group] = max(shares.get(manifest.group, 0), manifest.share_read)
        return sum(sizes[group] * share for group, share in shares.items()) / sum(sizes)
