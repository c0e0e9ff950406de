"""Reads Arrow files and streams, as Feather and Hugging Face's `datasets` save them."""

from collections.abc import Iterator

import pyarrow as pa

from batchgen.errors import UnreadableFileError
from batchgen.sources.arrow_values import refuse_duplicate_fields, rows_of
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.state.documents import Cursor

_FILE_MARK, _STREAM_MARK = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 1024


class Arrow(Source):
    extensions = ("arrow", "arrows", "feather", "ipc")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        row = 0
        for batch in _batches(file):
            names, size = batch.schema.names, batch.nbytes // max(1, batch.num_rows)
            wanted = set(file.needs.fields_needed(names, file.file.url))
            needed = batch.select([n for n, name in enumerate(names) if name in wanted])
            refuse_duplicate_fields(needed.schema)
            for at in range(max(0, start.row - row), batch.num_rows, _ROWS_AT_ONCE):
                found = rows_of(needed.slice(at, _ROWS_AT_ONCE), names)
                for line, fields in enumerate(found, row + at + 1):
                    yield RawRecord(fields, None, line, size)
            row += batch.num_rows


def is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE_MARK, _STREAM_MARK))


def _batches(file: OpenFile) -> Iterator[pa.RecordBatch]:
    """One batch is held whole, so memory goes by the size in which the file was written."""
    if file.head.startswith(_FILE_MARK):
        if not file.stream.seekable():
            raise UnreadableFileError("an Arrow file cannot be read inside an archive. Unpack it")
        reader = pa.ipc.open_file(file.stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif file.head:
        yield from pa.ipc.open_stream(file.stream)
