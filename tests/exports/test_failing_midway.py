"""An export that fails leaves the earlier one as it was."""

import os

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

import batchgen
from batchgen.errors import StorageError, UsageError
from batchgen.render import windows
from batchgen.storage.bucket import Bucket
from batchgen.storage.disk import Disk
from batchgen.storage.opening import storage_for
from tests.exports.test_destinations import contents
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts

FAILS_ON_THE_LAST_ROW = "id == 'p0' or (id == 'p5' and prompt > 1)"


@pytest.fixture(autouse=True)
def three_parts(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)


def fail_third_upload(monkeypatch, store):
    upload = store.upload
    urls = []

    def failing(self, file, url):
        urls.append(url)
        if len(urls) == 3:
            raise StorageError("The store is full.")
        upload(self, file, url)

    monkeypatch.setattr(store, "upload", failing)


@pytest.mark.parametrize("name", ["e/", "e.parquet", "e.csv", "e.xlsx"])
def test_a_row_that_cannot_be_written(tmp_path, name):
    submit(job := make_job(tmp_path, prompts(6)))
    batchgen.export(job, f"{tmp_path}/to/{name}")
    before = contents(tmp_path / "to")
    with pytest.raises(UsageError, match="failed on this record"):
        batchgen.export(job, f"{tmp_path}/to/{name}", where=FAILS_ON_THE_LAST_ROW)
    assert contents(tmp_path / "to") == before
    assert batchgen.export(job, f"{tmp_path}/to/{name}", where="id == 'p0'") == 1


def test_a_delta_table_gets_no_commit(tmp_path):
    submit(job := make_job(tmp_path, prompts(6)))
    batchgen.export(job, tmp_path / "table", format="delta")
    with pytest.raises(UsageError, match="failed on this record"):
        batchgen.export(job, tmp_path / "table", format="delta", where=FAILS_ON_THE_LAST_ROW)
    assert DeltaTable(tmp_path / "table").version() == 0


def test_a_disk_that_takes_only_some_parts(tmp_path, monkeypatch):
    submit(job := make_job(tmp_path, prompts(6)))
    batchgen.export(job, f"{tmp_path}/e/")
    before = contents(tmp_path / "e")
    fail_third_upload(monkeypatch, Disk)
    with pytest.raises(StorageError, match="full"):
        batchgen.export(job, f"{tmp_path}/e/", columns="id")
    assert contents(tmp_path / "e") == before


def test_what_a_killed_export_left_is_hidden_and_then_removed(tmp_path):
    submit(job := make_job(tmp_path, prompts(6)))
    batchgen.export(job, f"{tmp_path}/e/")
    names = sorted(os.listdir(tmp_path / "e"))
    (tmp_path / f"e/.part-0001-00000-00000-0000.{'0' * 32}.new").write_text("half")
    assert pq.read_table(tmp_path / "e").num_rows == 6
    batchgen.export(job, f"{tmp_path}/e/")
    assert sorted(os.listdir(tmp_path / "e")) == names


@pytest.mark.slow
def test_a_bucket_that_takes_only_some_parts(tmp_path, monkeypatch, minio, bucket):
    submit(job := make_job(tmp_path, prompts(6), output={"path": "out", "storage_options": minio}))
    storage = storage_for(bucket, minio)
    batchgen.export(job, f"{bucket}/e/")
    before = storage.files(f"{bucket}/e")
    fail_third_upload(monkeypatch, Bucket)
    with pytest.raises(StorageError, match="full"):
        batchgen.export(job, f"{bucket}/e/", columns="id")
    assert storage.files(f"{bucket}/e") == before
    batchgen.export(job, f"{bucket}/e/", columns="id")
    after = storage.files(f"{bucket}/e")
    assert len(after) == 3 and not set(after) & set(before)
