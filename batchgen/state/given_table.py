"""Removes the table of `submit(data=...)`, and remembers the types of its columns."""

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.state.output import GIVEN_TABLE, Output
from batchgen.storage.base import Entry
from batchgen.storage.files import open_file

_SCHEMA = "_state/data/schema"
_READ_BYTES = 64 << 10  # only the footer is read


def remove(output: Output) -> list[Entry]:
    """Returns the file that it removed, or an empty list if there was none."""
    table = output.storage.stat(f"{output.url}/{GIVEN_TABLE}")
    if table is None:
        return []
    schema = pq.read_schema(open_file(output.storage, table.url, table.size, _READ_BYTES))
    data = schema.remove_metadata().serialize().to_pybytes()
    output.storage.put(f"{output.url}/{_SCHEMA}", data)
    output.storage.delete(table.url)
    return [table]


def removed_schema(output: Output) -> pa.Schema | None:
    """Returns the schema of the table that `clean` removed, or None if it has removed none."""
    data = output.storage.read(f"{output.url}/{_SCHEMA}")
    return pa.ipc.read_schema(pa.py_buffer(data)) if data else None
