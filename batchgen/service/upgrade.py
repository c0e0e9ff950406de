"""Fills in the figures that earlier releases did not store with a batch, from what they kept."""

import json

from msgspec.structs import replace

from batchgen.service.costs import cost_in_summary
from batchgen.service.documents import NOT_RUN_BY_ENDING, Batch
from batchgen.service.store import Store
from batchgen.sources.streams import BLOCK_BYTES
from batchgen.storage.files import open_file


def with_figures(store: Store, batch: Batch) -> Batch:
    """Takes a batch that has ended. If its files were deleted, its cost is not known."""
    if batch.cost is not None or not batch.total:
        return batch
    counts = replace(batch.counts, not_run=_count_not_run(store, batch))
    return replace(batch, counts=counts, cost=cost_in_summary(store.job_output(batch.id)))


def _count_not_run(store: Store, batch: Batch) -> int:
    """Without its error file, nothing shows that any request of a stopped batch had failed."""
    cause = NOT_RUN_BY_ENDING.get(batch.status)
    if cause is None:
        return 0
    _, error_file_id = batch.result_ids
    url = store.content_url(error_file_id)
    entry = store.storage.stat(url)
    failed = 0
    if entry:
        for line in open_file(store.storage, url, entry.size, BLOCK_BYTES):
            error = json.loads(line)["error"]
            if error and error["code"] == cause.code:  # those that never ran come last
                break
            failed += 1
    return batch.counts.failed - failed
