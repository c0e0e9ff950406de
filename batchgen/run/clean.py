"""Removes a finished job's working files, but for the requests that a retry may need."""

from dataclasses import dataclass

from batchgen.errors import UsageError
from batchgen.replica.tasks import ANY_RETRY, keep_only_retryable
from batchgen.run.heartbeat import Heartbeat
from batchgen.state import given_table, parts
from batchgen.state.documents import TaskRef
from batchgen.state.lease import Lease, superseded
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel


@dataclass(frozen=True)
class Cleaned:
    freed_bytes: int
    kept_requests: int


def clean_job(output: Output) -> Cleaned:
    """Holds the lease while it works, so that no run starts meanwhile."""
    output.require_job()
    with Heartbeat(output, Lease.acquire(output)) as heartbeat:
        ledger = Ledger(output)
        if not ledger.is_finished():
            raise UsageError(
                f"The job in {output.url} is not finished, and needs its requests to resume.\n"
                "Nothing was changed. Submit it again first."
            )
        copies = _working_files(output)
        retryable = _retryable_tasks(output, ledger)
        if heartbeat.is_superseded():
            raise superseded(output)

        def clean(entry: Entry) -> int:
            """Returns the bytes that it has freed."""
            heartbeat.raise_if_ended()
            if task := retryable.get(entry.url):
                return entry.size - keep_only_retryable(output, task)
            output.storage.delete(entry.url)
            return entry.size

        retryable_parts = [ledger.parts[task.name] for task in retryable.values()]
        freed_bytes = sum(in_parallel(clean, copies, parts.at_once(retryable_parts)))
        freed_bytes += sum(entry.size for entry in given_table.remove(output))
        kept_requests = sum(part.tally.selected_by(ANY_RETRY) for part in retryable_parts)
        return Cleaned(max(0, freed_bytes), kept_requests)


def _working_files(output: Output) -> list[Entry]:
    entries = []
    requests = (output.tasks, output.segments, output.media)
    answers = (output.journal, output.dropped, output.replies, output.cascade_work)
    for folder in (*requests, *answers):
        entries += output.storage.files(folder)
    return entries


def _retryable_tasks(output: Output, ledger: Ledger) -> dict[str, TaskRef]:
    """Returns the tasks that hold a request which a retry may need, by their URLs."""
    last_cleaned = output.cleaned_snapshots()
    tasks = {}
    for task in ledger.tasks():
        has_requests = task.snapshot > last_cleaned
        if has_requests and ledger.parts[task.name].tally.selected_by(ANY_RETRY):
            tasks[output.task_url(task)] = task
    return tasks
