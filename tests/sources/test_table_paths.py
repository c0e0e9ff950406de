"""However a path leads to a table's files, its deleted rows are not run."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from batchgen.errors import UsageError
from batchgen.sources import files
from batchgen.sources.tables import delta
from tests.sources.test_tables import Delta, Iceberg, delete_by_vector, rows, run, without_catalog
from tests.support.jobs import make_job


def with_a_deleted_row(kind, folder):
    table = kind(str(folder / "lake/t"), {}, folder)
    table.append(rows(1, 3))
    (first,) = folder.rglob("*.parquet")
    table.delete("id = 3")
    without_catalog(folder / "lake/t")
    return first


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_table_is_never_read_as_plain_files(tmp_path, kind):
    dead = with_a_deleted_row(kind, tmp_path)
    paths = ["lake", "lake/t", "lake/**/*.parquet", str(dead.parent), f"{dead.parent}/*.parquet"]
    for number, path in enumerate(paths):
        assert run(make_job(tmp_path, input=path, output=f"out{number}"))[1] == [1]
    for path in [*paths, str(dead)]:
        for format_ in ("parquet", "jsonl"):
            with pytest.raises(UsageError, match=r"deleted rows(.|\n)*Remove input.format"):
                run(make_job(tmp_path, input={"path": path, "format": format_}))
    with pytest.raises(UsageError, match="none of its live files"):
        run(make_job(tmp_path, input=str(dead)))


def test_a_file_that_is_named_alone_loses_its_deleted_rows(tmp_path):
    root = tmp_path / "in"
    write_deltalake(root, rows(1, 2), configuration={"delta.enableDeletionVectors": "true"})
    delete_by_vector(root, [0])
    assert run(make_job(tmp_path, input=str(next(root.glob("*.parquet")))))[1] == [2]


def test_a_job_that_began_on_the_plain_files_goes_on_as_the_message_says(tmp_path, monkeypatch):
    with_a_deleted_row(Delta, tmp_path)
    job = make_job(tmp_path, input={"path": "lake/t", "format": "parquet"})
    with monkeypatch.context() as as_released:
        as_released.setattr(files, "with_live_files", lambda found, *_: found)
        assert run(job)[1] == [1, 1, 3]
    with pytest.raises(UsageError, match="has begun, also pass --sync-input"):
        run(job)
    assert run(make_job(tmp_path, input="lake/t"), sync_input=True)[1] == [1]


def test_plain_files_beside_a_table_or_a_folder_of_metadata_are_read(tmp_path):
    with_a_deleted_row(Delta, tmp_path)
    for name in ("data", "metadata"):
        (tmp_path / "lake" / name).mkdir()
    (tmp_path / "lake/metadata/train.metadata.json").write_text("{}")
    pq.write_table(rows(7), tmp_path / "lake/data/a.parquet")
    for number, path in enumerate(["lake/data", "lake/*/a.parquet"]):
        source = {"path": path, "format": "parquet"}
        assert run(make_job(tmp_path, input=source, output=f"out{number}"))[1] == [7]


class FarBucket(BaseHTTPRequestHandler):
    """Serves a folder as S3 does a bucket, to requests that are signed for its region."""

    def do_GET(self):
        if "/eu-west-2/s3/" not in self.headers["Authorization"]:
            return self.send(301, b"<Error><Code>PermanentRedirect</Code></Error>")
        url, root = urlsplit(self.path), self.server.folder
        if prefix := parse_qs(url.query).get("prefix"):
            listing = "".join(
                f"<Contents><Key>{file.relative_to(root)}</Key><Size>{file.stat().st_size}</Size>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                for file in sorted(root.glob(f"{prefix[0]}*.*"))
            )
            return self.send(200, f"<ListBucketResult>{listing}</ListBucketResult>".encode())
        file = root / url.path.removeprefix("/far/")
        return self.send(200, file.read_bytes()) if file.is_file() else self.send(404, b"")

    def send(self, status, data):
        self.send_response_only(status)
        self.send_header("Content-Length", len(data))
        if status == 301:
            self.send_header("x-amz-bucket-region", "eu-west-2")
        self.end_headers()
        self.wfile.write(data)


@pytest.mark.parametrize("region", [{}, {"client_kwargs": {"region_name": "us-west-1"}}])
def test_delta_follows_the_buckets_region(tmp_path, region):
    write_deltalake(tmp_path / "t", rows(1))
    with ThreadingHTTPServer(("127.0.0.1", 0), FarBucket) as server:
        server.folder = tmp_path
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        options = {"endpoint_url": address, "key": "k", "secret": "hush-hush-1"} | region
        try:
            for _ in range(2):  # the second time, boto is not redirected
                assert len(delta.live_files("s3://far/t", options)) == 1
        finally:
            server.shutdown()
