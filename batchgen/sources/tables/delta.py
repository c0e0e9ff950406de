"""Lists a Delta table's live files."""

import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from batchgen.errors import StorageError, UsageError, describe, missing_extra
from batchgen.sources.tables.columns import INSIDE
from batchgen.sources.tables.views import constants_of
from batchgen.state.bitmaps import packed
from batchgen.state.documents import Column, TableView

# With these, a file's rows are still as Parquet has them, or as a view makes them.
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
        about, schema = table.metadata(), json.loads(table.schema().to_json())
        mode = about.configuration.get("delta.columnMapping.mode", "none").lower()
        columns = list(_columns(root, schema, mode))
        if unknown := features - _KNOWN_FEATURES:
            raise _unreadable(root, f"the feature {', '.join(sorted(unknown))}")
        actions = pa.table(table.get_add_actions())
        deleted = _deleted_rows(table) if "deletionVectors" in features else {}
    except DeltaError as error:
        raise UsageError(f"The Delta table {root} cannot be read. {describe(error)}") from None
    except OSError as error:
        raise StorageError(f"Cannot read the Delta table {root}. {describe(error)}") from None
    urls = [_url(root, path) for path in actions["path"].to_pylist()]
    if strays := deleted.keys() - set(urls):
        raise _unreadable(
            root, f"a deletion vector for {min(strays)}, a file that it does not list"
        )
    partitions = _partitions(actions, columns)
    # The log has the last word on these, even if a file holds them too.
    columns = [Column(c.name, "") if c.name in about.partition_columns else c for c in columns]
    return {
        url: TableView(deleted.get(url, b""), constants, columns)
        for url, constants in zip(urls, partitions, strict=True)
    }


def _url(root: str, path: str) -> str:
    path = unquote(path).removeprefix("file://").replace("s3a://", "s3://", 1)
    return path if "://" in path or path.startswith("/") else f"{root}/{path}"


def _deleted_rows(table: Any) -> dict[str, bytes]:
    return {
        _url("", path.as_py()): packed(np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False)))
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _partitions(actions: pa.Table, columns: list[Column]) -> list[dict[str, Any]]:
    if "partition" not in actions.column_names or not actions.num_rows:
        return [{}] * actions.num_rows
    values = pa.RecordBatch.from_struct_array(actions["partition"].combine_chunks())
    names = {column.stored_name: column.name for column in columns if INSIDE not in column.name}
    return constants_of(values.rename_columns([names.get(n, n) for n in values.schema.names]))


def _columns(root: str, kind: Any, mode: str, path: tuple[str, ...] = ()) -> Iterator[Column]:
    match kind:
        case "variant":
            raise _unreadable(root, f"the variant type, in `{'.'.join(path)}`")
        case {"elementType": inner} | {"valueType": inner}:
            yield from _columns(root, inner, mode, path)
        case {"fields": fields}:
            for field in fields:
                name, about = field["name"], {} if mode == "none" else field["metadata"]
                stored = about.get("delta.columnMapping.physicalName", name)
                id_ = about.get("delta.columnMapping.id") if mode == "id" else None
                yield Column(INSIDE.join((*path, name)), stored, id_)
                yield from _columns(root, field["type"], mode, (*path, name))


def delta_options(root: str, given: dict[str, Any]) -> dict[str, str]:
    """deltalake has a client of its own, which takes other names than fsspec."""
    if root.startswith("gs://"):
        token = given.get("token")
        is_file = isinstance(token, str) and os.path.isfile(token)
        return {"google_service_account": str(token)} if is_file else {}
    if not root.startswith("s3://"):
        return {}
    from batchgen.storage.s3 import S3

    region = S3(given).region_of(root)  # deltalake follows no redirect
    given = given.get("client_kwargs", {}) | given | ({"region_name": region} if region else {})
    options = {ours: given[theirs] for theirs, ours in _S3_OPTIONS.items() if given.get(theirs)}
    if endpoint := options.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL"):
        options["AWS_ALLOW_HTTP"] = str(endpoint.startswith("http://")).lower()
        options.setdefault("AWS_REGION", os.environ.get("AWS_REGION", "us-east-1"))
    return options | ({"AWS_SKIP_SIGNATURE": "true"} if given.get("anon") else {})


def _unreadable(root: str, what: str) -> UsageError:
    return UsageError(
        f"The Delta table {root} uses {what}, which batchgen cannot read.\n"
        "Export the table to Parquet, and use that as the input."
    )
