"""Lists an Iceberg table's live files, with no catalog."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import _read_deletes
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import index_by_id
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable

from batchgen.errors import UsageError, describe
from batchgen.state.bitmaps import packed
from batchgen.state.documents import Column, TableView
from batchgen.storage.opening import storage_for

_VERSION = re.compile(r"/metadata/v?(\d+)[^/]*\.metadata\.json$")


class _Stored(InputFile):
    def __init__(self, location: str, data: bytes) -> None:
        super().__init__(location)
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> Any:
        return pa.BufferReader(self._data)


class _ReadOnly(FileIO):
    """Reads a table's own files through batchgen's storage, wherever the table has been moved."""

    def __init__(self, root: str, options: dict[str, Any]) -> None:
        super().__init__()
        self._root, self._options = root, options
        self.written_at = root

    def url(self, location: str) -> str:
        url, old = _plain(location), f"{_plain(self.written_at)}/"
        return f"{self._root}/{url.removeprefix(old)}" if url.startswith(old) else url

    def new_input(self, location: str) -> InputFile:
        url = self.url(location)
        if (data := storage_for(url, self._options).read(url)) is None:
            raise UsageError(f"The Iceberg table {self._root} lacks its file {url}.")
        return _Stored(location, data)

    def new_output(self, location: str) -> Any:
        raise PermissionError(location)

    def delete(self, location: Any) -> None:
        raise PermissionError(location)


def latest_metadata(root: str, options: dict[str, Any]) -> str:
    """Only a catalog knows for certain which file is current. A user may name that file instead."""
    storage = storage_for(root, options)
    urls = (entry.url for entry in storage.files(f"{root}/metadata"))
    versions = {url: int(found[1]) for url in urls if (found := _VERSION.search(url))}
    hint = (storage.read(f"{root}/metadata/version-hint.text") or b"").strip()
    newest = int(hint) if hint.isdigit() else max(versions.values(), default=None)
    match [url for url, version in versions.items() if version == newest]:
        case [only]:
            return only
    raise UsageError(
        f"It is unclear which metadata file of the Iceberg table {root} is current. "
        "Set input.path to the one that its catalog names."
    )


def live_files(root: str, metadata_url: str, options: dict[str, Any]) -> dict[str, TableView]:
    io = _ReadOnly(root, options)
    try:
        metadata = FromInputFile.table_metadata(io.new_input(metadata_url))
        io.written_at = metadata.location
        table = StaticTable(("input",), metadata, metadata_url, io, NoopCatalog("input"))
        tasks = list(table.scan().plan_files())
    except (ValueError, NotImplementedError, ValidationError) as error:
        raise _unreadable(root, describe(error)) from None
    columns = _columns(root, table)
    deletes_in = lru_cache(16)(lambda file: _read_deletes(io, file))
    views = {}
    for task in tasks:
        if task.file.file_format != FileFormat.PARQUET:
            raise _unreadable(root, f"It has {task.file.file_format.value} files.")
        rows = [deletes_in(file).get(task.file.file_path) for file in task.delete_files]
        positions = np.concatenate([[], *(some.to_numpy() for some in rows if some is not None)])
        views[io.url(task.file.file_path)] = TableView(packed(positions), {}, columns)
    return views


def _columns(root: str, table: Any) -> list[Column] | None:
    schemas, current = table.schemas().values(), table.schema()
    top = {field.field_id for field in current.fields}
    for id_, field in index_by_id(current).items():
        if field.initial_default is not None:
            raise _unreadable(root, f"The column `{field.name}` has a default for older rows.")
        names = {index_by_id(schema).get(id_, field).name for schema in schemas}
        if id_ not in top and len(names) > 1:
            raise _unreadable(root, f"The nested field `{field.name}` has been renamed.")
    if len(schemas) == 1:
        return None
    return [Column(field.name, field.name, field.field_id) for field in current.fields]


def _plain(location: str) -> str:
    return re.sub(r"^s3[an]://", "s3://", re.sub(r"^file:(//)?", "", location)).rstrip("/")


def _unreadable(root: str, cause: str) -> UsageError:
    return UsageError(
        f"The Iceberg table {root} cannot be read. {cause}\n"
        "Compact it, or export it to Parquet and use that as the input."
    )
