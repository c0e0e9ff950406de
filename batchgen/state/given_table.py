"""Removes the table of `submit(data=...)`, and remembers the types of its columns."""

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.state.output import GIVEN_TABLE, Output
from batchgen.storage.base import Entry
from batchgen.storage.files import open_file

_SCHEMA = "_state/data/schema"


def remove(output: Output) -> list[Entry]:
    """Returns the file that it removed, if there was one."""
    if (table := output.storage.stat(f"{output.url}/{GIVEN_TABLE}")) is None:
        return []
    schema = pq.read_schema(open_file(output.storage, table.url, table.size, 64 << 10))
    output.storage.put(f"{output.url}/{_SCHEMA}", schema.remove_metadata().serialize().to_pybytes())
    output.storage.delete(table.url)
    return [table]


def removed_schema(output: Output) -> pa.Schema | None:
    """Returns None unless `clean` has come to the table."""
    data = output.storage.read(f"{output.url}/{_SCHEMA}")
    return pa.ipc.read_schema(pa.py_buffer(data)) if data else None
