"""Reads Arrow files and streams, as Feather and Hugging Face's `datasets` save them."""

from collections.abc import Iterator

import pyarrow as pa

from batchgen.errors import UnreadableFileError
from batchgen.sources.arrow_values import refuse_duplicate_fields, rows_of
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.state.documents import Cursor

_FILE_SIGNATURE = b"ARROW1\0\0"
_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 1024


class Arrow(Source):
    extensions = ("arrow", "arrows", "feather", "ipc")

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        rows_before = 0
        for batch in _batches(file):
            names = batch.schema.names
            row_bytes = batch.nbytes // max(1, batch.num_rows)
            needed = set(file.needs.fields_needed(names, file.file.url))
            selected = batch.select([index for index, name in enumerate(names) if name in needed])
            refuse_duplicate_fields(selected.schema)
            first_offset = max(0, start.row - rows_before)
            for offset in range(first_offset, batch.num_rows, _ROWS_AT_ONCE):
                rows = rows_of(selected.slice(offset, _ROWS_AT_ONCE), names)
                for line, fields in enumerate(rows, rows_before + offset + 1):
                    yield RawRecord(fields, None, line, row_bytes)
            rows_before += batch.num_rows


def is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE_SIGNATURE, _STREAM_SIGNATURE))


def _batches(file: OpenFile) -> Iterator[pa.RecordBatch]:
    """Each batch is held whole, so memory depends on the batch size of the file's writer."""
    if file.head.startswith(_FILE_SIGNATURE):
        if not file.stream.seekable():
            raise UnreadableFileError("an Arrow file cannot be read inside an archive. Unpack it")
        reader = pa.ipc.open_file(file.stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif file.head:
        yield from pa.ipc.open_stream(file.stream)
