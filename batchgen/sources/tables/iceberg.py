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
from batchgen.sources.tables.columns import PATH_SEPARATOR
from batchgen.sources.tables.views import constants_of
from batchgen.state.bitmaps import packed
from batchgen.state.documents import Column, TableView
from batchgen.storage.opening import storage_for

# A table with no catalog commits by renaming a file to the next of these names.
_COMMITTED = re.compile(r"/metadata/v\d+(\.gz)?\.metadata\.json$")
_VERSION = re.compile(r"/metadata/v?(\d+)[^/]*$")
_MAX_SUGGESTED_FILES = 3


class _FileInMemory(InputFile):
    def __init__(self, location: str, data: bytes) -> None:
        super().__init__(location)
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> Any:
        return pa.BufferReader(self._data)


class _ReadOnlyIO(FileIO):
    """Reads a table's own files through batchgen's storage, wherever the table has been moved."""

    def __init__(self, root: str, options: dict[str, Any]) -> None:
        super().__init__()
        self._root = root
        self._options = options
        self.original_root = root  # as the table's metadata names it

    def url(self, location: str) -> str:
        """Returns where a file that the metadata names is now."""
        url = _as_url(location)
        original_start = f"{_as_url(self.original_root)}/"
        if url.startswith(original_start):
            return f"{self._root}/{url.removeprefix(original_start)}"
        return url

    def new_input(self, location: str) -> InputFile:
        url = self.url(location)
        data = storage_for(url, self._options).read(url)
        if data is None:
            raise UsageError(f"The Iceberg table {self._root} lacks its file {url}.")
        return _FileInMemory(location, data)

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
        f"{listed(urls[:_MAX_SUGGESTED_FILES])}"
    )


def _version_of(url: str) -> int:
    match = _VERSION.search(url)
    return int(match[1]) if match else -1


def live_files(root: str, metadata_url: str, options: dict[str, Any]) -> dict[str, TableView]:
    io = _ReadOnlyIO(root, options)
    try:
        metadata = FromInputFile.table_metadata(io.new_input(metadata_url))
        io.original_root = metadata.location
        table = StaticTable(("input",), metadata, metadata_url, io, NoopCatalog("input"))
        tasks = list(table.scan().plan_files())
    except (ValueError, NotImplementedError, ValidationError) as error:
        raise _unreadable(root, describe(error)) from None
    mapping = table.name_mapping()
    mapped_names = dict(_mapped_names(mapping.root)) if mapping else None
    columns = list(_columns(root, table.schema().as_struct(), mapped_names))

    @lru_cache(maxsize=16)  # one delete file may apply to many data files
    def deletes_in(delete_file: DataFile) -> dict[str, Any]:
        return _read_deletes(io, delete_file)

    views = {}
    for task in tasks:
        if task.file.file_format != FileFormat.PARQUET:
            raise _unreadable(root, f"It has {task.file.file_format.value} files.")
        deleted: list[Any] = [[]]  # numpy cannot concatenate nothing
        for delete_file in task.delete_files:
            positions = deletes_in(delete_file).get(task.file.file_path)
            if positions is not None:
                deleted.append(positions.to_numpy())
        view = TableView(packed(np.concatenate(deleted)), _partition(table, task.file), columns)
        views[io.url(task.file.file_path)] = view
    return views


def _mapped_names(fields: list[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _mapped_names(field.fields)


def _columns(
    root: str,
    type_: IcebergType,
    mapped_names: dict[int | None, list[str]] | None,
    path: tuple[str, ...] = (),
) -> Iterator[Column]:
    """Yields the fields of every struct in a type.

    `mapped_names` is the table's name mapping, by which files that have no field ids are read.
    """
    if isinstance(type_, ListType):
        yield from _columns(root, type_.element_type, mapped_names, path)
    elif isinstance(type_, MapType):
        yield from _columns(root, type_.value_type, mapped_names, path)
    elif isinstance(type_, StructType):
        for field in type_.fields:
            if field.initial_default is not None:
                raise _unreadable(root, f"The column `{field.name}` has a default for older rows.")
            if mapped_names is None:
                stored_names = [field.name]
            else:
                stored_names = mapped_names.get(field.field_id) or [""]  # "" matches no name
            field_path = (*path, field.name)
            for stored_name in stored_names:
                yield Column(PATH_SEPARATOR.join(field_path), stored_name, field.field_id)
            yield from _columns(root, field.field_type, mapped_names, field_path)


def _partition(table: StaticTable, file: DataFile) -> JsonObject:
    """Returns a file's partition values. One that came from a Hive table lacks those columns."""
    columns_by_id = {field.field_id: field for field in table.schema().fields}
    values = {}
    for index, partition_field in enumerate(table.specs()[file.spec_id].fields):
        column = columns_by_id.get(partition_field.source_id)
        if column and isinstance(partition_field.transform, IdentityTransform):
            arrow_type = schema_to_pyarrow(column.field_type)
            values[column.name] = pa.array([file.partition[index]], arrow_type)
    if not values:
        return {}
    return constants_of(pa.record_batch(values))[0]


def _as_url(location: str) -> str:
    """Respells `file:`, `s3a://` and `s3n://` locations as batchgen's storage takes them."""
    url = re.sub(r"^file:(//)?", "", location)
    url = re.sub(r"^s3[an]://", "s3://", url)
    return url.rstrip("/")


def _unreadable(root: str, cause: str) -> UsageError:
    return UsageError(
        f"The Iceberg table {root} cannot be read. {cause}\n"
        "Compact it, or export it to Parquet and use that as the input."
    )
