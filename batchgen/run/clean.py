"""Removes a finished job's copies of its requests."""

from batchgen.errors import UsageError
from batchgen.run.heartbeat import Heartbeat
from batchgen.state.lease import Lease, superseded
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel


def clean_job(output: Output) -> list[Entry]:
    """Returns the files that it removed. It holds the lease, so that no run starts meanwhile."""
    output.require_job()
    with Heartbeat(output, Lease.acquire(output)) as heartbeat:
        if not (ledger := Ledger(output)).is_finished():
            raise UsageError(
                f"The job in {output.url} is not finished, and needs its requests to resume.\n"
                "Nothing was changed. Submit it again first."
            )
        folders = output.tasks, output.segments, output.journal
        copies = [entry for folder in folders for entry in output.storage.files(folder)]
        if heartbeat.is_superseded():
            raise superseded(output)
        # This comes first, so that no retry counts on a task which a killed `clean` had removed.
        output.storage.put(f"{output.cleanings}/{len(ledger.snapshots):06}", b"{}")

        def remove(entry: Entry) -> None:
            heartbeat.raise_if_ended()
            output.storage.delete(entry.url)

        in_parallel(remove, copies)
        return copies
