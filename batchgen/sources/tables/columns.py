"""Finds a table's columns in one of its files, which may be older than the table's schema."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from batchgen.jsontext import Padded
from batchgen.state.documents import Column

# A view's list of columns is flat. A struct's field is listed under its path, whose names are
# joined with this, since a name may hold a dot. A column is listed once for each name that it has
# been stored under.
PATH_SEPARATOR = "\x1f"

Reshaper = Callable[[Any], Any]


@dataclass
class TableColumn:
    """Describes a column of the table, or a field of a struct."""

    field_id: int | None = None
    stored_names: list[str] = field(default_factory=list)
    inner: "dict[str, TableColumn]" = field(default_factory=dict)


def column_tree(columns: list[Column]) -> dict[str, TableColumn]:
    """Turns a view's flat list into the top columns, each with its fields inside it."""
    root = TableColumn()
    for column in columns:
        node = root
        for name in column.name.split(PATH_SEPARATOR):
            node = node.inner.setdefault(name, TableColumn())
        node.field_id = column.field_id
        node.stored_names.append(column.stored_name)
    return root.inner


def match_fields(
    columns: dict[str, TableColumn], stored_fields: Iterable[pa.Field]
) -> dict[str, pa.Field]:
    """Returns the file's field for each column that it has. If both have an id, that decides."""
    fields = list(stored_fields)
    by_id = {_field_id(stored): stored for stored in fields}
    by_name = {stored.name.lower(): stored for stored in fields}
    by_name |= {stored.name: stored for stored in fields}  # an exact match wins

    def find(column: TableColumn) -> pa.Field | None:
        if column.field_id is None:  # a Delta table's, where the case of a name does not matter
            for stored_name in column.stored_names:
                for name in (stored_name, stored_name.lower()):
                    if name and name in by_name:
                        return by_name[name]
            return None
        if column.field_id in by_id:
            return by_id[column.field_id]
        for stored in fields:
            if stored.name in column.stored_names and _field_id(stored) is None:
                return stored
        return None

    matches = {}
    for name, column in columns.items():
        match = find(column)
        if match is not None:
            matches[name] = match
    return matches


def reshaper(columns: dict[str, TableColumn], type_: pa.DataType) -> Reshaper | None:
    """Returns a function that gives the structs in a value the table's fields.

    Returns None if values of this type have those fields already.
    """
    if not columns or not pa.types.is_nested(type_):
        return None
    if pa.types.is_struct(type_):
        return _struct_reshaper(columns, type_)
    is_map = pa.types.is_map(type_)
    reshape_item = reshaper(columns, type_.item_type if is_map else type_.value_type)
    if reshape_item is None:
        return None

    def reshape(value: Any) -> Any:
        if not value:
            return value
        if is_map:
            return Padded({key: reshape_item(item) for key, item in value.items()})
        return list(map(reshape_item, value))

    return reshape


def _struct_reshaper(columns: dict[str, TableColumn], type_: pa.StructType) -> Reshaper | None:
    matches = match_fields(columns, type_)
    stored_names = {name: matches[name].name if name in matches else None for name in columns}
    inner_reshapers = {}
    for name, stored in matches.items():
        if inner := reshaper(columns[name].inner, stored.type):
            inner_reshapers[name] = inner
    has_same_names = list(columns) == list(stored_names.values()) == type_.names
    if has_same_names and not inner_reshapers:
        return None

    def reshape(value: Any) -> Any:
        if value is None:
            return None
        fields = Padded({name: value.get(stored) for name, stored in stored_names.items()})
        for name, reshape_inner in inner_reshapers.items():
            fields[name] = reshape_inner(fields[name])
        return fields

    return reshape


def _field_id(stored: pa.Field) -> int | None:
    field_id = (stored.metadata or {}).get(b"PARQUET:field_id")
    return None if field_id is None else int(field_id)
