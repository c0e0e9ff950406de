"""`preview`: a few records through a real worker, into a folder that is then thrown away."""

import asyncio
import tempfile

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.pipeline import cluster
from batchgen.pipeline.context import Context
from batchgen.pipeline.placement import Placement
from batchgen.pipeline.spanning import engine_for
from batchgen.records import Record
from batchgen.replica.replica import Assignment, Worker
from batchgen.spec.job import OutputSpec
from batchgen.state import parts, tables
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo

_SHOWN = ["id", "source", "row", "status", "text", "reasoning", "finish_reason", "embedding",
          "error_code", "error_message", "prompt_tokens", "completion_tokens",
          "response"]  # fmt: skip


def preview(
    context: Context, revision: str | None, placement: Placement, records: list[Record]
) -> list[JsonObject]:
    """Each record's row, with its request as it was sent."""
    options = cluster.reservation(placement)
    rows = cluster.result(cluster.submit(_run, context, revision, placement, records, **options))
    by_place = {(row["source"], row["row"]): row for row in rows}
    return [
        by_place[r.source, r.row] | {"request": msgspec.json.decode(r.body or b"null")}
        for r in records
    ]


class _OneTask:
    def __init__(self, task: TaskRef) -> None:
        self._tasks: asyncio.Queue[Assignment] = asyncio.Queue()
        self._tasks.put_nowait(Assignment(task))
        self.published = asyncio.Event()

    async def take(self) -> Assignment:
        return await self._tasks.get()

    async def done(self, task: TaskRef, part: PartInfo) -> None:
        self.published.set()


def _run(
    context: Context, revision: str | None, placement: Placement, records: list[Record]
) -> list[JsonObject]:
    context.enter()
    task = TaskRef("0001-preview", "only", len(records))

    async def work(output: Output) -> None:
        source = _OneTask(task)
        worker = Worker(
            context.job,
            output,
            Scope(1, {}),
            source,
            lambda: engine_for(context, revision, placement),
        )
        async with asyncio.TaskGroup() as group:
            working = group.create_task(worker.run())
            await source.published.wait()
            working.cancel()

    with tempfile.TemporaryDirectory() as folder:
        output = Output.open(OutputSpec(path=folder))
        table = tables.task_table([[record] for record in records])
        output.storage.put(output.task_url(task), tables.to_bytes(table))
        asyncio.run(work(output))
        return list(parts.read_rows(output, task.name, _SHOWN).to_pylist())
