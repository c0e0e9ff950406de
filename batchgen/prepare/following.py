"""Works out what a job must run again, and drop, when a part of an earlier job has changed."""

from dataclasses import replace

import msgspec
import numpy as np

from batchgen.records import Status
from batchgen.render.condition import takes_failed
from batchgen.render.selection import rows_per_result
from batchgen.sources.job_results import open_output
from batchgen.spec.job import InputSpec
from batchgen.state import bitmaps, parts
from batchgen.state.documents import Change, InputFile, Origin


def has_changed(before: Origin, now: Origin) -> bool:
    return before.round != now.round or before.removed != now.removed


def follow(before: Origin, file: InputFile, spec: InputSpec) -> tuple[Change, InputFile | None]:
    """Returns the change to a part since `before`, and the file to read for its new rows.

    The file is None if the job has no new row to run.
    """
    now = file.origin
    assert now
    with_failed = takes_failed(spec)
    output_url, _, task = file.url.removesuffix(".parquet").rpartition("/results/part-")
    rows = parts.read_rows(open_output(output_url, spec), task, ["round", "status"])
    is_new = rows["round"].to_numpy() > before.round

    dropped = np.setdiff1d(bitmaps.positions_in(now.removed), bitmaps.positions_in(before.removed))
    # Most retries replace only failed rows, of which this job has made no record.
    if with_failed or now.replacing_round > before.round:
        replaced = bitmaps.positions_not_in(now.removed, rows.num_rows)[is_new]
        dropped = np.concatenate([dropped, replaced])
    change = Change(origin=now, dropped=bitmaps.packed(dropped), stride=rows_per_result(spec))

    to_run = is_new
    if not with_failed:
        to_run = is_new & parts.is_status(rows, Status.OK).to_numpy()
    if not to_run.any():
        return change, None
    only_new_rows = msgspec.structs.replace(now, after_round=before.round)
    return change, replace(file, origin=only_new_rows)
