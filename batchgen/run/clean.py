"""Removes a finished job's copies of its input, but for the requests that a retry may need."""

from dataclasses import dataclass

from batchgen.errors import UsageError
from batchgen.replica.tasks import ANY_RETRY, keep_only_retryable
from batchgen.run.heartbeat import Heartbeat
from batchgen.state import given_table, parts
from batchgen.state.lease import Lease, superseded
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel


@dataclass(frozen=True)
class Cleaned:
    freed_bytes: int
    kept_requests: int


def clean_job(output: Output) -> Cleaned:
    """It holds the lease, so that no run starts meanwhile."""
    output.require_job()
    with Heartbeat(output, Lease.acquire(output)) as heartbeat:
        if not (ledger := Ledger(output)).is_finished():
            raise UsageError(
                f"The job in {output.url} is not finished, and needs its requests to resume.\n"
                "Nothing was changed. Submit it again first."
            )
        folders = output.tasks, output.segments, output.journal, output.dropped, output.media
        copies = [entry for folder in folders for entry in output.storage.files(folder)]
        given_up = output.cleaned_snapshots()
        retryable = {name: part.tally.selected_by(ANY_RETRY) for name, part in ledger.parts.items()}
        needed = {
            output.task_url(task): task
            for window in ledger.windows()
            for task in window.tasks
            if task.snapshot > given_up and retryable[task.name]
        }
        if heartbeat.is_superseded():
            raise superseded(output)

        def clean(entry: Entry) -> int:
            heartbeat.raise_if_ended()
            if task := needed.get(entry.url):
                return entry.size - keep_only_retryable(output, task)
            output.storage.delete(entry.url)
            return entry.size

        at_once = parts.at_once(ledger.parts[task.name] for task in needed.values())
        freed = sum(in_parallel(clean, copies, at_once))
        freed += sum(entry.size for entry in given_table.remove(output))
        return Cleaned(max(0, freed), sum(retryable[task.name] for task in needed.values()))
