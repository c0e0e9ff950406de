"""Lists a Delta table's live files."""

import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from batchgen.errors import StorageError, UsageError, describe, missing_extra
from batchgen.sources.tables.columns import PATH_SEPARATOR
from batchgen.sources.tables.views import constants_of
from batchgen.state.bitmaps import packed
from batchgen.state.documents import Column, TableView

# These reader features leave a file's rows as Parquet has them, or a `TableView` covers them.
_KNOWN_FEATURES = frozenset(
    {
        "columnMapping",
        "deletionVectors",
        "timestampNtz",
        "typeWidening",
        "typeWidening-preview",
        "v2Checkpoint",
        "vacuumProtocolCheck",
        "variantType",  # writers declare it for any table; a column of that type is refused
    }
)
# From s3fs's name for each option, to deltalake's.
_S3_OPTIONS = {
    "key": "AWS_ACCESS_KEY_ID",
    "secret": "AWS_SECRET_ACCESS_KEY",
    "token": "AWS_SESSION_TOKEN",
    "profile": "AWS_PROFILE",
    "endpoint_url": "AWS_ENDPOINT_URL",
    "region_name": "AWS_REGION",
}


def live_files(root: str, options: dict[str, Any]) -> dict[str, TableView]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise missing_extra(f"The Delta table {root}", "delta") from None
    try:
        table = DeltaTable(root, storage_options=delta_options(root, options))
        features = set(table.protocol().reader_features or ())
        metadata = table.metadata()
        schema = json.loads(table.schema().to_json())
        mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        columns = list(_columns(root, schema, mapping_mode))
        if unknown := features - _KNOWN_FEATURES:
            raise _unreadable(root, f"the feature {', '.join(sorted(unknown))}")
        actions = pa.table(table.get_add_actions())
        deleted = _deleted_rows(table) if "deletionVectors" in features else {}
    except DeltaError as error:
        raise UsageError(f"The Delta table {root} cannot be read. {describe(error)}") from None
    except OSError as error:
        raise StorageError(f"Cannot read the Delta table {root}. {describe(error)}") from None
    urls = [_url(root, path) for path in actions["path"].to_pylist()]
    if unlisted := deleted.keys() - set(urls):
        raise _unreadable(
            root, f"a deletion vector for {min(unlisted)}, a file that it does not list"
        )
    partitions = _partitions(actions, columns)
    # A partition's value comes from the log, even if a file holds that column too.
    for index, column in enumerate(columns):
        if column.name in metadata.partition_columns:
            columns[index] = Column(column.name, stored_name="")
    return {
        url: TableView(deleted.get(url, b""), constants, columns)
        for url, constants in zip(urls, partitions, strict=True)
    }


def _url(root: str, path: str) -> str:
    path = unquote(path).removeprefix("file://").replace("s3a://", "s3://", 1)
    is_absolute = "://" in path or path.startswith("/")
    return path if is_absolute else f"{root}/{path}"


def _deleted_rows(table: Any) -> dict[str, bytes]:
    """Returns a bitmap for each file that has a deletion vector, by its URL."""
    bitmaps = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, vector in zip(batch["filepath"], batch["selection_vector"], strict=True):
            is_live = vector.values.to_numpy(zero_copy_only=False)
            bitmaps[_url("", path.as_py())] = packed(np.flatnonzero(~is_live))
    return bitmaps


def _partitions(actions: pa.Table, columns: list[Column]) -> list[dict[str, Any]]:
    """Returns each file's partition values, under the table's names for those columns."""
    if "partition" not in actions.column_names or not actions.num_rows:
        return [{}] * actions.num_rows
    values = pa.RecordBatch.from_struct_array(actions["partition"].combine_chunks())
    top_columns = [column for column in columns if PATH_SEPARATOR not in column.name]
    table_names = {column.stored_name: column.name for column in top_columns}
    names = [table_names.get(name, name) for name in values.schema.names]
    return constants_of(values.rename_columns(names))


def _columns(
    root: str, type_: Any, mapping_mode: str, path: tuple[str, ...] = ()
) -> Iterator[Column]:
    """Yields the fields of every struct in a type, which is given as in Delta's JSON schema."""
    match type_:
        case "variant":
            raise _unreadable(root, f"the variant type, in `{'.'.join(path)}`")
        case {"elementType": inner} | {"valueType": inner}:
            yield from _columns(root, inner, mapping_mode, path)
        case {"fields": fields}:
            for field in fields:
                field_path = (*path, field["name"])
                mapping = {} if mapping_mode == "none" else field["metadata"]
                stored_name = mapping.get("delta.columnMapping.physicalName", field["name"])
                field_id = mapping.get("delta.columnMapping.id") if mapping_mode == "id" else None
                yield Column(PATH_SEPARATOR.join(field_path), stored_name, field_id)
                yield from _columns(root, field["type"], mapping_mode, field_path)


def delta_options(root: str, given: dict[str, Any]) -> dict[str, str]:
    """Translates a job's `storage_options` for deltalake, which has a client of its own."""
    if root.startswith("s3://"):
        return _s3_options(root, given)
    if root.startswith("gs://"):
        token = given.get("token")
        if isinstance(token, str) and os.path.isfile(token):
            return {"google_service_account": token}
    return {}


def _s3_options(root: str, given: dict[str, Any]) -> dict[str, str]:
    from batchgen.storage.s3 import S3

    region = S3(given).region_of(root)  # deltalake follows no redirect
    flattened = given.get("client_kwargs", {}) | given
    if region:
        flattened["region_name"] = region
    options = {}
    for s3fs_name, delta_name in _S3_OPTIONS.items():
        if flattened.get(s3fs_name):
            options[delta_name] = flattened[s3fs_name]
    if endpoint := options.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL"):
        options["AWS_ALLOW_HTTP"] = "true" if endpoint.startswith("http://") else "false"
        options.setdefault("AWS_REGION", os.environ.get("AWS_REGION", "us-east-1"))
    if flattened.get("anon"):
        options["AWS_SKIP_SIGNATURE"] = "true"
    return options


def _unreadable(root: str, what: str) -> UsageError:
    return UsageError(
        f"The Delta table {root} uses {what}, which batchgen cannot read.\n"
        "Export the table to Parquet, and use that as the input."
    )
