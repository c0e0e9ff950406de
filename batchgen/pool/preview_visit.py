"""Runs a few records on a replica, into a folder that is then thrown away."""

import asyncio
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from batchgen.errors import Failure
from batchgen.jsontext import JsonObject
from batchgen.records import Record
from batchgen.replica.replica import Replica
from batchgen.scheduler.messages import StatusUpdate
from batchgen.scheduler.scheduler import Scheduler
from batchgen.scheduler.starts import StartRules
from batchgen.spec.job import Job, OutputSpec
from batchgen.state import parts, tables
from batchgen.state.documents import Scope, TaskRef
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch

POLL_S = 0.25  # how long one call waits for a preview's outcome
_SHOWN_COLUMNS = [
    "id",
    "source",
    "row",
    "status",
    "text",
    "reasoning",
    "finish_reason",
    "embedding",
    "error_code",
    "error_message",
    "prompt_tokens",
    "completion_tokens",
    "response",
    "score",
    "probabilities",
]


@dataclass(frozen=True)
class PreviewVisit:
    """Keeps its task and its part on the replica's own node, since others may share no disk."""

    load_job: Callable[[], Job]  # is called on the replica
    records: list[Record]

    async def __call__(self, replica: Replica, run: str) -> None:
        """The first replica to claim the preview runs it, and the others do nothing."""
        claimed_by = await replica.dispatcher.claim(run, replica.slot)
        if claimed_by is None:
            await replica.dispatcher.deliver(run, await self._outcome(replica))
        elif claimed_by == replica.slot:  # this process has replaced the one that claimed it
            await replica.dispatcher.deliver(run, Failure("The replica died. See the log."))

    async def _outcome(self, replica: Replica) -> Failure | list[JsonObject]:
        try:
            with explaining_full_scratch(), tempfile.TemporaryDirectory() as folder:
                return await self._rows(replica, Output.open(OutputSpec(path=folder)))
        except Exception as error:
            return Failure.of(error)

    async def _rows(self, replica: Replica, output: Output) -> list[JsonObject]:
        job = self.load_job()
        task = TaskRef("0001-preview", "only", len(self.records))
        table = tables.task_table([[record] for record in self.records])
        output.storage.put(output.task_url(task), tables.to_bytes(table))
        scheduler = Scheduler(
            [task],
            expects_tasks=False,
            pool_size=1,
            stall_timeout_s=job.retry.stall_timeout_s,
            restart=lambda _: None,
            rules=StartRules(job.engine.start_timeout_s),
        )
        worker = replica.worker(job, output, Scope(1, {}), scheduler)
        working = asyncio.create_task(worker.run("preview", None, 0))
        try:
            update = StatusUpdate()
            while not (update.parts or update.failure):
                update = await scheduler.next_update()
                sys.stderr.write(update.printed)
            await scheduler.stop(0)
        finally:
            working.cancel()
            await asyncio.wait([working])
        if update.failure:
            raise update.failure.error()
        return list(parts.read_rows(output, task.name, _SHOWN_COLUMNS).to_pylist())


def shown_rows(outcome: Failure | list[JsonObject], records: list[Record]) -> list[JsonObject]:
    """Returns each record's row with its request as it was sent, or raises the failure."""
    if isinstance(outcome, Failure):
        raise outcome.error()
    by_place = {(row["source"], row["row"]): row for row in outcome}
    rows = []
    for record in records:
        request = msgspec.json.decode(record.body or b"null")
        rows.append(by_place[record.source, record.row] | {"request": request})
    return rows
