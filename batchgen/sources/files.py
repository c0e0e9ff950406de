"""Reads one input file of any format, from any cursor."""

import csv
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import unquote

import pyarrow as pa

from batchgen.errors import AccessDeniedError, UnreadableFileError
from batchgen.jsontext import JsonObject
from batchgen.sources import csv_files, json_files, streams
from batchgen.sources.parquet_files import read_parquet
from batchgen.sources.raw import RawRecord
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.opening import storage_for

_EXTENSION = re.compile(r"\.(\w+?)(\.(gz|gzip|zst|zstd|bz2))?$", re.I)
_FORMATS = {"ndjson": "jsonl", "pq": "parquet", "tab": "tsv"} | {
    name: name for name in ("jsonl", "json", "csv", "tsv", "parquet", "txt")
}
_DAMAGE = (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException, csv.Error)


class FileReader:
    """Iterate once. Raises UnreadableFileError if the file does not reach a proper end."""

    def __init__(
        self,
        file: InputFile,
        spec: InputSpec,
        wanted: set[str],
        start: Cursor,
        content: bytes | None = None,
    ) -> None:
        self._file, self._spec, self._wanted = file, spec, wanted
        self._start, self._content = start, content
        self._lines: streams.Lines | None = None

    def cursor(self, row: int) -> Cursor:
        """Where to go on after the record that was yielded last, which is row `row - 1`."""
        line, offset = (self._lines.line, self._lines.offset) if self._lines else (0, 0)
        return Cursor(self._start.file, row, line, offset)

    def __iter__(self) -> Iterator[RawRecord]:
        try:
            storage = storage_for(self._file.url, self._spec.storage_options)
            yield from self._read(*streams.open_bytes(storage, self._file, self._content))
        except AccessDeniedError:
            raise UnreadableFileError("access to it was denied") from None
        except _DAMAGE as error:
            raise UnreadableFileError(f"it is cut off or damaged ({error})") from None

    def _read(self, stream: BinaryIO, head: bytes) -> Iterator[RawRecord]:
        format_ = self._spec.format if self._spec.format != "auto" else named_format(self._file.url)
        if not head:
            return iter(())
        if format_ == "parquet" or head.startswith(b"PAR1\x15"):
            if not stream.seekable():
                raise UnreadableFileError("Parquet cannot be read inside an archive. Unpack it")
            return read_parquet(stream, self._start.row)
        lines = streams.Lines(stream, head, self._spec.csv.encoding)
        format_ = format_ or self._format_by_content(lines.head)
        named_txt = format_ == "txt" and self._spec.format == "auto"
        if named_txt and csv_files.is_spreadsheet_text(lines.head, self._wanted):
            format_ = "tsv"
        if format_ in ("json", "jsonl") and not json_files.is_line_by_line(lines.head):
            return itertools.islice(json_files.read_values(lines), self._start.row, None)
        self._lines = lines
        if format_ in ("csv", "tsv"):
            is_tsv = format_ == "tsv"
            return csv_files.read_csv(lines, self._spec.csv, is_tsv, self._wanted, self._start)
        lines.skip_to(self._start.offset, self._start.line)
        if format_ == "txt":
            lines.check_encoding()
            return json_files.read_text(lines)
        return json_files.read_jsonl(lines)

    def _format_by_content(self, head: bytes) -> str:
        if re.match(rb'\s*(\{\s*"|\[\s*[{"])', head):
            return "json"
        return "csv" if csv_files.looks_like_table(head, self._wanted) else "txt"


def named_format(url: str) -> str | None:
    extension = _EXTENSION.search(url)
    return _FORMATS.get(extension[1].lower()) if extension else None


def partition_fields(url: str) -> JsonObject:
    """The values in a path's Hive folders, such as `day=2026-01-01/`."""
    folders = (name.partition("=") for name in url.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if key and equals
    }
