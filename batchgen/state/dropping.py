"""Finds the rows that a later snapshot has taken out of the job."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from batchgen.state import bitmaps
from batchgen.state.documents import Change, Scope
from batchgen.state.tally import PartInfo


def kept(rows: pa.Table, scope: Scope, snapshot: int) -> pa.Array:
    """Returns, for each row, whether it still counts. The rows joined the job in `snapshot`."""
    sources = rows["source"].unique().to_pylist()
    dropped_files = [url for url in sources if scope.drops(url, snapshot)]
    is_dropped = pc.is_in(rows["source"], pa.array(dropped_files, pa.string())).to_numpy()
    for url in scope.changes.keys() & sources:
        for changed_in, change in scope.changes[url].items():
            if snapshot < changed_in:
                is_dropped = is_dropped | _dropped_by(change, url, rows)
    return pa.array(~is_dropped, pa.bool_())


def _dropped_by(change: Change, url: str, rows: pa.Table) -> Any:
    """Returns, for each row, whether the change to another job's part at `url` drops it."""
    positions_in_part = rows["row"].to_numpy() // change.stride
    is_at_dropped_position = np.isin(positions_in_part, bitmaps.positions_in(change.dropped))
    is_from_part = pc.equal(rows["source"], url).to_numpy()
    return is_at_dropped_position & is_from_part


def with_removed_rows(info: PartInfo, is_kept: pa.Array) -> PartInfo:
    """Returns `info` with the rows that are not kept added to its `removed`.

    The bitmap goes by the position that each row first had, because a later job knows it by that.
    """
    first_positions = bitmaps.positions_not_in(info.removed, len(is_kept))
    removed_now = first_positions[~is_kept.to_numpy(zero_copy_only=False)]
    removed = np.concatenate([bitmaps.positions_in(info.removed), removed_now])
    return replace(info, removed=bitmaps.packed(removed))
