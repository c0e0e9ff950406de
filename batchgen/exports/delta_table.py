"""Makes a Delta table equal to a job's rows in one commit, and leaves anyone else's table alone."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import StorageError, UsageError, describe, missing_extra
from batchgen.results import places
from batchgen.sources.tables.delta import delta_options
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import file_at
from batchgen.storage.opening import storage_for

_MARK = "batchgen.job"
_KEEP_THE_ROWS = ("OPTIMIZE", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES")
_UNCOMMITTED = re.compile(r"part-\d+-[\da-f-]{36}-c\d+\..*|_delta_log")


class DeltaDestination:
    def __init__(
        self, spec: OutputSpec, ledger: Ledger, url: str, source: InputSpec | None, overwrite: bool
    ) -> None:
        try:
            import deltalake
        except ImportError:
            raise missing_extra("A Delta table", "delta") from None
        output, storage = Output.open(spec), storage_for(url, spec.storage_options)
        self._url, self._options = url, delta_options(url, spec.storage_options)
        self._job = _digest(output.require_job().created_at)
        places.refuse_outputs(output, storage, url)
        files = [known.file for known in ledger.files()]
        places.refuse_input(output, storage, {url, f"{url}/part-0.parquet"}, files, source)
        names = [name for name in storage.children(url) if not name.startswith(".")]
        receipt = f"{output.url}/_state/exports/delta-{_digest(url)}"
        self._table: Any = None
        if any(name.endswith(".json") for name in storage.children(f"{url}/_delta_log")):
            self._table = self._call(deltalake.DeltaTable, url, storage_options=self._options)
            if not (overwrite or self._is_own()):
                raise UsageError(
                    f"{url} is a Delta table whose rows are not this job's export.\n"
                    "It was left as it is. Choose another place, or pass --overwrite."
                )
        elif file_at(storage, url) or (
            names and not (output.storage.stat(receipt) and all(map(_UNCOMMITTED.fullmatch, names)))
        ):
            raise UsageError(f"{url} holds other files.\nNothing was written. Choose a new folder.")
        with suppress(StorageError):  # so that a first export which is killed can be run again
            output.storage.put(receipt, b"")

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        import deltalake

        stored = pa.schema(field.with_type(_held_as(field.type)) for field in schema)
        raised: list[BaseException] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for table in tables:
                    yield from _cast(table, stored).to_batches()
            except BaseException as error:  # which the library would hand back as text
                raised.append(error)
                raise

        try:
            self._call(
                deltalake.write_deltalake,
                self._table or self._url,
                pa.RecordBatchReader.from_batches(stored, batches()),
                mode="overwrite" if self._table else "error",
                schema_mode="overwrite" if self._table else None,
                storage_options=self._options,
                commit_properties=deltalake.CommitProperties(custom_metadata={_MARK: self._job}),
            )
        except StorageError:
            if raised:
                raise raised[0] from None
            raise

    def _is_own(self) -> bool:
        commits = self._call(self._table.history, 100)
        changes = (one for one in commits if one.get("operation") not in _KEEP_THE_ROWS)
        return bool(next((one.get(_MARK) for one in changes), None) == self._job)

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            problem = f"Cannot write the Delta table {self._url}. {describe(error)}"
            raise StorageError(f"{problem}\nIts rows are as they were.") from None


def _held_as(kind: pa.DataType) -> pa.DataType:
    """Delta has no times of day, durations or unsigned numbers, and counts in microseconds."""
    types = pa.types
    if types.is_time(kind) or types.is_duration(kind) or types.is_null(kind):
        return pa.string()
    if types.is_unsigned_integer(kind):
        return pa.decimal128(20, 0) if kind == pa.uint64() else pa.int64()
    return pa.timestamp("us", kind.tz and "UTC") if types.is_timestamp(kind) else kind


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def column(field: pa.Field) -> Any:
        values = table[field.name]
        if values.type != field.type and pa.types.is_string(field.type):
            texts = (None if one is None else jsontext.as_text(one) for one in values.to_pylist())
            return pa.array(texts, pa.string())
        return values.cast(field.type, safe=not pa.types.is_timestamp(field.type))

    return pa.table(list(map(column, schema)), schema=schema)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]
