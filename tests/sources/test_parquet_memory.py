"""Parquet whose columns are far larger once decoded than in the file."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import UsageError
from batchgen.sources.parquet_batches import ParquetBatches
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

BLOB = b"x" * (1 << 20)


def repeated(value, count, nulls_first=0):
    return pa.DictionaryArray.from_arrays([None] * nulls_first + [0] * count, [value])


def save(folder, **columns):
    (folder / "in").mkdir()
    pq.write_table(pa.table(columns), folder / "in/a.parquet", store_schema=False)
    return folder / "in/a.parquet"


@pytest.mark.parametrize(
    "column",
    [
        repeated(BLOB, 100, nulls_first=100),
        pa.StructArray.from_arrays([repeated(BLOB, 200)], ["bytes"]),
        pa.ListArray.from_arrays(list(range(0, 201, 2)), repeated(BLOB, 200)),
        pa.ListArray.from_arrays(list(range(0, 10**7 + 1, 10**5)), pa.repeat(0, 10**7)),
    ],
    ids=["flat", "in a struct", "in a list", "numbers"],
)
def test_batches_are_sized_as_decoded(tmp_path, column):
    parquet, before = ParquetBatches(save(tmp_path, blob=column)), pa.total_allocated_bytes()
    held = [(b.num_rows, pa.total_allocated_bytes() - before) for b in parquet.read(0, ["blob"])]
    assert sum(rows for rows, _ in held) == len(column)
    assert max(size for _, size in held) < 32 << 20  # of 80 MB or more


@pytest.mark.parametrize(
    ("request_", "names", "read"),
    [
        ({"prompt": "{{ my_text }}"}, ["My Text", "blob"], ["My Text"]),
        ({"prompt": "{{ record['a.b'] }}"}, ["a.b", "blob"], ["a.b"]),
        ({"prompt": "{{ record.other }}"}, ["other", "blob"], ["other", "blob"]),
        ({}, ["prompt", "blob"], ["prompt"]),
        ({}, ["only"], ["only"]),
    ],
)
def test_only_the_columns_that_are_used_or_kept_are_read(
    tmp_path, monkeypatch, request_, names, read
):
    save(tmp_path, id=["1"], **{name: ["a"] for name in names})
    seen, real = set(), ParquetBatches.read
    monkeypatch.setattr(ParquetBatches, "read", lambda *a: seen.update(a[2]) or real(*a))
    submit(job := make_job(tmp_path, input={"path": "in", "keep": ["id"]}, request=request_))
    assert [(row["text"], row["input"]) for row in rows_of(job)] == [("re: a", '{"id":"1"}')]
    assert seen == {"id", *read}


def test_a_misspelt_field_is_still_matched_with_the_columns_that_were_not_read(tmp_path):
    save(tmp_path, question=["a"])
    job = make_job(tmp_path, input={"path": "in", "keep": []}, request={"prompt": "{{ qestion }}"})
    with pytest.raises(UsageError, match="Did you mean `question`"):
        submit(job)
