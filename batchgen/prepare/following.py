"""Works out what a job must run again, and drop, when a part of an earlier job has changed."""

from dataclasses import replace

import msgspec
import numpy as np

from batchgen.records import Status
from batchgen.render.condition import takes_failed
from batchgen.render.selection import stride_of
from batchgen.sources.job_results import open_output
from batchgen.spec.job import InputSpec
from batchgen.state import bitmaps, parts
from batchgen.state.documents import Change, InputFile, Origin


def has_changed(then: Origin, now: Origin) -> bool:
    return (then.round, then.removed) != (now.round, now.removed)


def follow(then: Origin, file: InputFile, spec: InputSpec) -> tuple[Change, InputFile | None]:
    """Also returns the file, as far as it has rows to run."""
    now, with_failed = file.origin, takes_failed(spec)
    assert now
    root, _, name = file.url.removesuffix(".parquet").rpartition("/results/part-")
    rows = parts.read_rows(open_output(root, spec), name, ["round", "status"])
    is_new = rows["round"].to_numpy() > then.round
    dropped = np.setdiff1d(bitmaps.positions_in(now.removed), bitmaps.positions_in(then.removed))
    # Most retries replace only failed rows, of which this job has made no record.
    if with_failed or now.replacing_round > then.round:
        replaced = bitmaps.positions_beside(now.removed, rows.num_rows)[is_new]
        dropped = np.concatenate([dropped, replaced])
    to_run = is_new if with_failed else is_new & parts.is_status(rows, Status.OK).to_numpy()
    rest = replace(file, origin=msgspec.structs.replace(now, after_round=then.round))
    return Change(now, bitmaps.packed(dropped), stride_of(spec)), rest if to_run.any() else None
