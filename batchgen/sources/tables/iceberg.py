"""Lists an Iceberg table's live files, with no catalog."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import _read_deletes, schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import IcebergType, ListType, MapType, StructType

from batchgen.errors import UsageError, describe, listed
from batchgen.jsontext import JsonObject
from batchgen.sources.listing import is_hidden
from batchgen.sources.tables.columns import INSIDE
from batchgen.sources.tables.views import constants_of
from batchgen.state.bitmaps import packed
from batchgen.state.documents import Column, TableView
from batchgen.storage.opening import storage_for

# A table with no catalog commits by renaming a file to the next of these names.
_COMMITTED = re.compile(r"/metadata/v\d+(\.gz)?\.metadata\.json$")
_VERSION = re.compile(r"/metadata/v?(\d+)[^/]*$")
_OFFERED_FILES = 3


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
    """Returns the current metadata file of a table that has no catalog.

    `version-hint.text` is written after a commit, so it may lag, and is not used. With a catalog,
    the file is written before the commit, so the newest may be that of a commit which failed.
    """
    entries = storage_for(root, options).files(f"{root}/metadata")
    urls = [entry.url for entry in entries if entry.url.endswith(".metadata.json")]
    urls = [url for url in urls if not is_hidden(url.rpartition("/")[2])]
    urls.sort(key=_version_of, reverse=True)
    if urls and all(map(_COMMITTED.search, urls)):
        return urls[0]
    raise UsageError(
        f"The Iceberg table {root} belongs to a catalog, and only that knows which of its "
        "metadata files is current. The newest may be of a commit that failed.\n"
        "Nothing was changed. Set input.path to the file that the catalog gives as the table's "
        "`metadata_location`. To read only a partition, add input.where. The newest files are:\n"
        f"{listed(urls[:_OFFERED_FILES])}"
    )


def _version_of(url: str) -> int:
    found = _VERSION.search(url)
    return int(found[1]) if found else -1


def live_files(root: str, metadata_url: str, options: dict[str, Any]) -> dict[str, TableView]:
    io = _ReadOnly(root, options)
    try:
        metadata = FromInputFile.table_metadata(io.new_input(metadata_url))
        io.written_at = metadata.location
        table = StaticTable(("input",), metadata, metadata_url, io, NoopCatalog("input"))
        tasks = list(table.scan().plan_files())
    except (ValueError, NotImplementedError, ValidationError) as error:
        raise _unreadable(root, describe(error)) from None
    mapping = table.name_mapping()
    names = dict(_mapped_names(mapping.root)) if mapping else None
    columns = list(_columns(root, table.schema().as_struct(), names))
    deletes_in = lru_cache(16)(lambda file: _read_deletes(io, file))
    views = {}
    for task in tasks:
        if task.file.file_format != FileFormat.PARQUET:
            raise _unreadable(root, f"It has {task.file.file_format.value} files.")
        rows = [deletes_in(file).get(task.file.file_path) for file in task.delete_files]
        positions = np.concatenate([[], *(some.to_numpy() for some in rows if some is not None)])
        view = TableView(packed(positions), _partition(table, task.file), columns)
        views[io.url(task.file.file_path)] = view
    return views


def _mapped_names(fields: list[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _mapped_names(field.fields)


def _columns(
    root: str,
    kind: IcebergType,
    names: dict[int | None, list[str]] | None,
    path: tuple[str, ...] = (),
) -> Iterator[Column]:
    """`names` are those of the table's name mapping, for files that were added without ids."""
    if isinstance(kind, ListType | MapType):
        inner = kind.element_type if isinstance(kind, ListType) else kind.value_type
        yield from _columns(root, inner, names, path)
    for field in kind.fields if isinstance(kind, StructType) else ():
        if field.initial_default is not None:
            raise _unreadable(root, f"The column `{field.name}` has a default for older rows.")
        for stored in [field.name] if names is None else names.get(field.field_id) or [""]:
            yield Column(INSIDE.join((*path, field.name)), stored, field.field_id)
        yield from _columns(root, field.field_type, names, (*path, field.name))


def _partition(table: StaticTable, file: DataFile) -> JsonObject:
    """A file that came from a Hive table lacks the columns that it is partitioned by."""
    columns, values = {field.field_id: field for field in table.schema().fields}, {}
    for index, part in enumerate(table.specs()[file.spec_id].fields):
        if isinstance(part.transform, IdentityTransform) and (of := columns.get(part.source_id)):
            values[of.name] = pa.array([file.partition[index]], schema_to_pyarrow(of.field_type))
    return constants_of(pa.record_batch(values))[0] if values else {}


def _plain(location: str) -> str:
    return re.sub(r"^s3[an]://", "s3://", re.sub(r"^file:(//)?", "", location)).rstrip("/")


def _unreadable(root: str, cause: str) -> UsageError:
    return UsageError(
        f"The Iceberg table {root} cannot be read. {cause}\n"
        "Compact it, or export it to Parquet and use that as the input."
    )
