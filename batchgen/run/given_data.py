"""Stores the table of `submit(data=...)` in the output folder, where a job reads it as any file."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import UsageError, describe
from batchgen.run import claim
from batchgen.sources.arrow_values import rows_of
from batchgen.spec.job import Job
from batchgen.state import given_table, lease
from batchgen.state.output import GIVEN_TABLE, Output
from batchgen.storage.space import explaining_full_scratch

_ROWS_AT_ONCE = 8192


def with_data(job: Job, data: Any) -> Job:
    """Returns the job with the table as its input. A row's position becomes its `row`."""
    output = Output.open(job.output)
    url = f"{output.url}/{GIVEN_TABLE}"
    has_begun = claim.existing_job(job, output) is not None
    with explaining_full_scratch(), tempfile.TemporaryDirectory(prefix="batchgen-") as folder:
        file = Path(folder, "table.parquet")
        digest = _write_table(data, file)
        _require_same_data(output, url, digest, has_begun=has_begun)
        is_cleaned = has_begun and given_table.removed_schema(output) is not None
        if not (is_cleaned or output.storage.stat(url)):
            output.storage.upload(file, url)
    source = {
        "path": [url],
        "format": "parquet",
        "allow_removed": True,  # by `clean`
        # A model or images may need the input's own options.
        "storage_options": job.input.storage_options or job.output.storage_options,
    }
    return job.model_copy(update={"input": job.input.model_copy(update=source)})


def _require_same_data(output: Output, table_url: str, digest: bytes, *, has_begun: bool) -> None:
    """Raises if the folder is for other data. Data that no job has begun on is replaced."""
    digest_url = f"{table_url}.sha256"
    if not has_begun:
        output.storage.create(digest_url, digest)
    if output.storage.read(digest_url) == digest:
        return
    holder = lease.latest_holder(output)
    if has_begun or (holder and not holder.is_over):
        raise UsageError(
            f"{output.url} holds a job on other data, or on the same rows in another "
            "order.\nNothing was changed. Pass the same data, or choose a new output.path."
        )
    output.storage.delete(table_url)
    output.storage.put(digest_url, digest)


def _write_table(data: Any, file: Path) -> bytes:
    """Returns a digest of the rows' values, which does not depend on their library or batches."""
    digest = hashlib.sha256()
    of_no_rows = digest.digest()
    writer = None
    try:
        for table in _tables(data):
            if writer is None:
                writer = pq.ParquetWriter(file, table.schema)
            writer.write_table(table.cast(writer.schema), _ROWS_AT_ONCE)
            for batch in table.to_batches(_ROWS_AT_ONCE):
                for row in rows_of(batch, batch.schema.names):
                    digest.update(jsontext.encode(row))
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"The data cannot be stored as a table. {describe(error)}") from None
    finally:
        if writer:
            writer.close()
    if digest.digest() == of_no_rows:
        raise UsageError("The data has no rows.")
    return digest.hexdigest().encode()


def _tables(data: Any) -> Iterator[pa.Table]:
    """Knows each library by the modules of the data's classes, so that none is imported."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "pandas" in libraries and hasattr(data, "columns"):
        yield pa.Table.from_pandas(data, preserve_index=any(data.index.names))
    elif "polars" in libraries and hasattr(data, "lazy"):
        yield data.lazy().collect().to_arrow()
    elif "datasets" in libraries and not isinstance(data, dict):
        yield from data.with_format("arrow").iter(_ROWS_AT_ONCE)
    elif "ray" in libraries:
        data.context.execution_options.preserve_order = True
        yield from data.iter_batches(batch_size=_ROWS_AT_ONCE, batch_format="pyarrow")
    elif hasattr(data, "__arrow_c_stream__"):
        batches = pa.RecordBatchReader.from_stream(data)
        yield from (pa.Table.from_batches([batch]) for batch in batches)
    else:
        raise UsageError(
            "data= takes a pandas, Polars or Arrow table, one split of a Hugging Face data set, "
            f"or a Ray dataset, and not a {type(data).__name__}."
        )
