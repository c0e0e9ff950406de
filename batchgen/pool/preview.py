"""Runs a few records on one of a pool's replicas, into a folder that is then thrown away."""

import asyncio
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.jsontext import JsonObject
from batchgen.pool import autoscaler
from batchgen.pool.context import Context
from batchgen.pool.need import Need
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.pools import Pools
from batchgen.records import Record
from batchgen.replica.replica import Replica
from batchgen.scheduler.messages import StatusUpdate
from batchgen.scheduler.scheduler import Scheduler
from batchgen.scheduler.starts import StartRules
from batchgen.spec.job import OutputSpec
from batchgen.state import parts, tables
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch

_WAIT_S = 0.25
_SHOWN = ["id", "source", "row", "status", "text", "reasoning", "finish_reason", "embedding",
          "error_code", "error_message", "prompt_tokens", "completion_tokens",
          "response", "score", "probabilities"]  # fmt: skip


def preview(pools: Pools, need: Need, records: list[Record]) -> Iterator[list[JsonObject] | None]:
    """Yields None while it waits, and then each record's row with its request as it was sent."""
    pool, run = pools.attach(need, most_replicas=1)
    try:
        pools.invite(pool, run, _PreviewVisit(need.context, records))
        watch = NodeWatch(need.placement, autoscaler.outlook)
        while (rows := ray.get(pool.dispatcher.outcome.remote(run, _WAIT_S))) is None:
            if error := pool.execution and pool.execution.error:
                raise BatchgenError(f"The replica failed. {describe(error)}")
            watch.check()
            yield None
    except ray.exceptions.RayError as error:
        raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
    finally:
        pools.detach(pool, run, need.context.job.engine.keep_warm_s)
    if isinstance(rows, Failure) and rows.exit_code == 1 and pools.stop_sharing(pool):
        yield from preview(pools, need, records)
        return
    if isinstance(rows, Failure):
        raise rows.error()
    by_place = {(row["source"], row["row"]): row for row in rows}
    yield [
        by_place[r.source, r.row] | {"request": msgspec.json.decode(r.body or b"null")}
        for r in records
    ]


@dataclass(frozen=True)
class _PreviewVisit:
    """Keeps its task and its part on the replica's own node, since others may share no disk."""

    context: Context
    records: list[Record]

    async def __call__(self, replica: Replica, run: str) -> None:
        outcome: Failure | list[JsonObject] = Failure("The replica died. See the log.")
        if (earlier := await replica.dispatcher.claim(run, replica.slot)) is None:
            try:
                with explaining_full_scratch(), tempfile.TemporaryDirectory() as folder:
                    outcome = await self._rows(replica, Output.open(OutputSpec(path=folder)))
            except Exception as error:
                outcome = Failure.of(error)
        if earlier in (None, replica.slot):
            await replica.dispatcher.deliver(run, outcome)

    async def _rows(self, replica: Replica, output: Output) -> list[JsonObject]:
        job, task = self.context.join(), TaskRef("0001-preview", "only", len(self.records))
        table = tables.task_table([[record] for record in self.records])
        output.storage.put(output.task_url(task), tables.to_bytes(table))
        stall_s, rules = job.retry.stall_timeout_s, StartRules(job.engine.start_timeout_s)
        scheduler = Scheduler([task], False, 1, stall_s, lambda _: None, rules=rules)
        worker = replica.worker(job, output, Scope(1, {}), scheduler)
        working = asyncio.create_task(worker.run("preview", None, 0))
        try:
            update = StatusUpdate()
            while not (update.parts or update.failure):
                sys.stderr.write((update := await scheduler.next_update()).printed)
            await scheduler.stop(0)
        finally:
            working.cancel()
            await asyncio.wait([working])
        if update.failure:
            raise update.failure.error()
        return list(parts.read_rows(output, task.name, _SHOWN).to_pylist())
