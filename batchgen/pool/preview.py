"""Runs a few records through a real replica, into a folder that is then thrown away."""

import asyncio
import tempfile

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.pool import autoscaler, cluster
from batchgen.pool.context import Context
from batchgen.pool.placement import Placement
from batchgen.pool.spanning import engine_for
from batchgen.records import Record
from batchgen.replica.replica import Replica
from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler.scheduler import Scheduler
from batchgen.scheduler.starts import StartRules
from batchgen.spec.job import OutputSpec
from batchgen.state import parts, tables
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch

_SHOWN = ["id", "source", "row", "status", "text", "reasoning", "finish_reason", "embedding",
          "error_code", "error_message", "prompt_tokens", "completion_tokens",
          "response", "score", "probabilities"]  # fmt: skip


def preview(
    context: Context, revision: str | None, placement: Placement, records: list[Record]
) -> list[JsonObject]:
    """Returns each record's row, with its request as it was sent."""
    options = cluster.reservation(placement)
    pending = cluster.submit(_run, context, revision, placement, records, **options)
    rows = autoscaler.result_of_replica(pending, placement)
    by_place = {(row["source"], row["row"]): row for row in rows}
    return [
        by_place[r.source, r.row] | {"request": msgspec.json.decode(r.body or b"null")}
        for r in records
    ]


def _run(
    context: Context, revision: str | None, placement: Placement, records: list[Record]
) -> list[JsonObject]:
    context.enter()
    task = TaskRef("0001-preview", "only", len(records))

    async def work(output: Output) -> None:
        stall_s, rules = (
            context.job.retry.stall_timeout_s,
            StartRules(context.job.engine.start_timeout_s),
        )
        scheduler = Scheduler([task], False, 1, stall_s, lambda _: None, rules=rules)
        replica = Replica(
            context.job,
            output,
            Scope(1, {}),
            scheduler,
            lambda: engine_for(context, revision, placement),
            ReplicaStatus("preview"),
        )
        running = asyncio.create_task(replica.run("preview", None, 0))
        while not ((update := await scheduler.next_update()).parts or update.failure):
            pass
        await scheduler.stop(0)
        await running
        if update.failure:
            raise update.failure.error()

    with explaining_full_scratch(), tempfile.TemporaryDirectory() as folder:
        output = Output.open(OutputSpec(path=folder))
        table = tables.task_table([[record] for record in records])
        output.storage.put(output.task_url(task), tables.to_bytes(table))
        # `asyncio.run` would wait for the thread of a start that hangs.
        asyncio.new_event_loop().run_until_complete(work(output))
        return list(parts.read_rows(output, task.name, _SHOWN).to_pylist())
