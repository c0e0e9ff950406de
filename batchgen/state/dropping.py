"""Finds the rows that a later snapshot has taken out of the job."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from batchgen.state import bitmaps
from batchgen.state.documents import Scope
from batchgen.state.tally import PartInfo


def kept(rows: pa.Table, scope: Scope, snapshot: int) -> pa.Array:
    """Returns a flag for each of these rows, which came into the job with `snapshot`."""
    sources = rows["source"].unique().to_pylist()
    dropped = [url for url in sources if scope.drops(url, snapshot)]
    gone = pc.is_in(rows["source"], pa.array(dropped, pa.string())).to_numpy()
    for url in scope.changes.keys() & sources:
        for number, change in scope.changes[url].items():
            if snapshot < number:
                places = rows["row"].to_numpy() // change.stride
                is_changed = np.isin(places, bitmaps.positions_in(change.dropped))
                gone = gone | (is_changed & pc.equal(rows["source"], url).to_numpy())
    return pa.array(~gone, pa.bool_())


def noting_removed(info: PartInfo, flags: pa.Array) -> PartInfo:
    """A job that reads this part goes on knowing each row by the position that it first had."""
    gone = bitmaps.positions_beside(info.removed, len(flags))[~flags.to_numpy(False)]
    removed = np.concatenate([bitmaps.positions_in(info.removed), gone])
    return replace(info, removed=bitmaps.packed(removed))
