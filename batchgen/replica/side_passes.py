"""Turns a task's records into those that a side pass sends."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.state import bitmaps, tables
from batchgen.state.documents import SidePass, TaskRef


def wanted(side_pass: SidePass, task: TaskRef) -> pa.Array:
    return pa.array(bitmaps.flags_of(side_pass.wanted[task.name], task.records))


def records_for(side_pass: SidePass, records: pa.Table) -> pa.Table:
    """A side pass's rows hold none of the input. Their `row` is the record's position."""
    positions = pa.array(np.arange(records.num_rows))
    columns = {"id": "", "source": "", "input": "", "row": positions}
    if side_pass.kind:
        bodies = pa.array(_cheap_bodies(side_pass, records), pa.binary())
        units = _units(records["unit"].to_numpy(), bodies)
        columns |= {"kind": side_pass.kind, "body": bodies, "unit": units}
    return tables.with_columns(records, columns)


def _cheap_bodies(side_pass: SidePass, records: pa.Table) -> list[bytes]:
    model = {"model": side_pass.model}
    bodies = []
    texts = records["cheap_text"].to_pylist()
    for text, main_body in zip(texts, records["body"].to_pylist(), strict=True):
        if text is None:
            bodies.append(b"")
        elif side_pass.kind == "embedding":
            bodies.append(jsontext.encode(model | {"input": text}))
        else:
            bodies.append(jsontext.encode(msgspec.json.decode(main_body) | model))
    return bodies


def _units(main_units: np.ndarray, bodies: pa.Array) -> pa.Array:
    """Records stay duplicates only if their cheap requests are equal too."""
    has_other_body = pc.not_equal(bodies[1:], bodies[:-1]).to_numpy(zero_copy_only=False)
    begins_unit = has_other_body | (main_units[1:] != main_units[:-1])
    return pa.array(np.cumsum([0, *begins_unit]))
