"""Makes a Delta table equal to a job's rows in one commit, and leaves anyone else's table alone."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import StorageError, UsageError, describe, missing_extra
from batchgen.results import protected_paths
from batchgen.sources.tables.delta import delta_options
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Storage, file_at
from batchgen.storage.opening import storage_for

_JOB_KEY = "batchgen.job"  # in the metadata of each commit that an export makes
_OPERATIONS_THAT_KEEP_ROWS = ("OPTIMIZE", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES")
_MAX_COMMITS_READ = 100
# A first export that is killed before its commit leaves files with these names.
_LEFTOVER = re.compile(r"part-\d+-[\da-f-]{36}-c\d+\..*|_delta_log")


class DeltaDestination:
    """Stands for the table of an export. Making one checks that it may be written."""

    def __init__(
        self,
        spec: OutputSpec,
        ledger: Ledger,
        url: str,
        source: InputSpec | None,
        *,
        overwrite: bool = False,
    ) -> None:
        try:
            import deltalake
        except ImportError:
            raise missing_extra("A Delta table", "delta") from None
        output = Output.open(spec)
        storage = storage_for(url, spec.storage_options)
        self._url = url
        self._options = delta_options(url, spec.storage_options)
        self._job_digest = _digest(output.require_job().created_at)

        protected_paths.refuse_outputs(output, storage, url)
        input_files = [state.file for state in ledger.files()]
        targets = {url, f"{url}/part-0.parquet"}  # the second stands for the table's files
        protected_paths.refuse_input(output, storage, targets, input_files, source)

        receipt = f"{output.url}/_state/exports/delta-{_digest(url)}"
        names = [name for name in storage.children(url) if not name.startswith(".")]
        self._table: Any = None
        if _has_commits(storage, url):
            with self._explaining_errors():
                self._table = deltalake.DeltaTable(url, storage_options=self._options)
            if not (overwrite or self._has_this_jobs_rows()):
                raise UsageError(
                    f"{url} is a Delta table whose rows are not this job's export.\n"
                    "It was left as it is. Choose another place, or pass --overwrite."
                )
        elif file_at(storage, url) or (names and not _are_leftovers(names, output, receipt)):
            raise UsageError(f"{url} holds other files.\nNothing was written. Choose a new folder.")
        with suppress(StorageError):  # so that a first export which is killed can be run again
            output.storage.put(receipt, b"")

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        import deltalake

        delta_schema = pa.schema(field.with_type(_delta_type(field.type)) for field in schema)
        # The library turns what `batches` raises into text, so the error itself is kept here.
        reading_errors: list[BaseException] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for table in tables:
                    arrays = [_cast(table[field.name], field.type) for field in delta_schema]
                    yield from pa.table(arrays, schema=delta_schema).to_batches()
            except BaseException as error:
                reading_errors.append(error)
                raise

        reader = pa.RecordBatchReader.from_batches(delta_schema, batches())
        commit = deltalake.CommitProperties(custom_metadata={_JOB_KEY: self._job_digest})
        exists = self._table is not None
        try:
            with self._explaining_errors():
                deltalake.write_deltalake(
                    self._table if exists else self._url,
                    reader,
                    mode="overwrite" if exists else "error",
                    schema_mode="overwrite" if exists else None,
                    storage_options=self._options,
                    commit_properties=commit,
                )
        except StorageError:
            if reading_errors:
                raise reading_errors[0] from None
            raise

    def _has_this_jobs_rows(self) -> bool:
        """Tells whether the latest commit that changed the rows was an export of this job."""
        with self._explaining_errors():
            commits = self._table.history(_MAX_COMMITS_READ)
        for commit in commits:
            if commit.get("operation") not in _OPERATIONS_THAT_KEEP_ROWS:
                return bool(commit.get(_JOB_KEY) == self._job_digest)
        return False

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problem = f"Cannot write the Delta table {self._url}. {describe(error)}"
            raise StorageError(f"{problem}\nIts rows are as they were.") from None


def _has_commits(storage: Storage, url: str) -> bool:
    return any(name.endswith(".json") for name in storage.children(f"{url}/_delta_log"))


def _are_leftovers(names: list[str], output: Output, receipt: str) -> bool:
    """Tells whether a folder holds only what a killed export of this job has left."""
    has_exported_here = output.storage.stat(receipt) is not None
    return has_exported_here and all(map(_LEFTOVER.fullmatch, names))


def _delta_type(data_type: pa.DataType) -> pa.DataType:
    """Delta has no times of day, durations or unsigned numbers, and counts in microseconds."""
    types = pa.types
    if types.is_time(data_type) or types.is_duration(data_type) or types.is_null(data_type):
        return pa.string()
    if data_type == pa.uint64():
        return pa.decimal128(20, 0)  # the largest has 20 digits
    if types.is_unsigned_integer(data_type):
        return pa.int64()
    if types.is_timestamp(data_type):
        return pa.timestamp("us", "UTC" if data_type.tz else None)
    return data_type


def _cast(values: pa.ChunkedArray, data_type: pa.DataType) -> Any:
    if values.type != data_type and pa.types.is_string(data_type):
        texts = [None if value is None else jsontext.as_text(value) for value in values.to_pylist()]
        return pa.array(texts, pa.string())
    may_lose_nanoseconds = pa.types.is_timestamp(data_type)
    return values.cast(data_type, safe=not may_lose_nanoseconds)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]
