"""Finds a table's columns in one of its files, which may be older than the table's schema."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from batchgen.jsontext import Padded
from batchgen.state.documents import Column

# A view's list of columns is flat. A struct's field is listed under its path, joined with this,
# since a name may hold a dot. A column that files have had several names for is listed for each.
INSIDE = "\x1f"

Reshape = Callable[[Any], Any]


@dataclass
class Wanted:
    """Describes a column of the table, or a field of a struct."""

    field_id: int | None = None
    stored_names: list[str] = field(default_factory=list)
    inner: "dict[str, Wanted]" = field(default_factory=dict)


def tree_of(columns: list[Column]) -> dict[str, Wanted]:
    root = Wanted()
    for column in columns:
        wanted = root
        for name in column.name.split(INSIDE):
            wanted = wanted.inner.setdefault(name, Wanted())
        wanted.field_id = column.field_id
        wanted.stored_names.append(column.stored_name)
    return root.inner


def matched(wanted: dict[str, Wanted], stored: Iterable[pa.Field]) -> dict[str, pa.Field]:
    """Returns the file's field for each column that it has. If both have an id, that decides."""
    fields = list(stored)
    by_id = {_id(one): one for one in fields}
    by_name = {one.name.lower(): one for one in fields} | {one.name: one for one in fields}

    def find(column: Wanted) -> pa.Field | None:
        if column.field_id is None:  # Delta's, which minds no case
            names = (name for given in column.stored_names for name in (given, given.lower()))
            return next((by_name[name] for name in names if name and name in by_name), None)
        if column.field_id in by_id:
            return by_id[column.field_id]
        named = (one for one in fields if one.name in column.stored_names and _id(one) is None)
        return next(named, None)

    return {name: one for name, column in wanted.items() if (one := find(column)) is not None}


def reshaping(wanted: dict[str, Wanted], kind: pa.DataType) -> Reshape | None:
    """Returns what gives a value's structs the table's fields, or None if they have them."""
    if not wanted or not pa.types.is_nested(kind):
        return None
    if pa.types.is_struct(kind):
        return _reshaping_struct(wanted, kind)
    is_map = pa.types.is_map(kind)
    if (inner := reshaping(wanted, kind.item_type if is_map else kind.value_type)) is None:
        return None
    if is_map:
        return lambda value: value and Padded({key: inner(one) for key, one in value.items()})
    return lambda value: value and list(map(inner, value))


def _reshaping_struct(wanted: dict[str, Wanted], kind: pa.StructType) -> Reshape | None:
    found = matched(wanted, kind)
    stored = {name: found[name].name if name in found else None for name in wanted}
    inner = {name: reshaping(wanted[name].inner, one.type) for name, one in found.items()}
    if list(stored) == list(stored.values()) == kind.names and not any(inner.values()):
        return None

    def reshape(value: Any) -> Any:
        if value is None:
            return None
        fields = Padded({name: value.get(stored_name) for name, stored_name in stored.items()})
        fields.update({name: change(fields[name]) for name, change in inner.items() if change})
        return fields

    return reshape


def _id(stored: pa.Field) -> int | None:
    found = (stored.metadata or {}).get(b"PARQUET:field_id")
    return None if found is None else int(found)
