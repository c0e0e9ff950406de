import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batchgen.engines.models import local_copy
from batchgen.errors import AccessDeniedError, StorageError, UsageError
from batchgen.storage import bucket as bucket_module
from batchgen.storage.opening import storage_for
from tests.support.faults import Proxy
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts


def test_a_race_to_create_or_replace_has_one_winner(stored):
    storage = stored.storage

    def race(write):
        with ThreadPoolExecutor(6) as pool:
            won = list(pool.map(write, [b"%d" % n for n in range(6)]))
        assert won.count(True) == 1
        return b"%d" % won.index(True)

    for n in range(10):
        url = f"{stored.url}/part[{n}]"
        assert race(lambda data, url=url: storage.create(url, data)) == storage.read(url)
        old = storage.stat(url).version
        assert (
            race(lambda data, url=url, old=old: storage.replace(url, b"v" + data, old))
            == storage.read(url)[1:]
        )
    assert [e.url for e in storage.files(stored.url, "part[3")] == [f"{stored.url}/part[3]"]


@pytest.mark.slow
def test_storage_mistakes_are_explained(minio, bucket, monkeypatch):
    with pytest.raises(AccessDeniedError, match="Check the credentials"):
        storage_for(bucket, minio | {"secret": "wrong-secret"}).put(f"{bucket}/x", b"")
    with pytest.raises(UsageError, match="bucket does not exist"):
        storage_for(bucket, minio).put("s3://no-such-bucket/x", b"")
    monkeypatch.setattr(bucket_module, "FIRST_CONTACT_PATIENCE_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = minio | {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(StorageError, match="Check that the store is up"):
            storage_for(bucket, options).read(f"{bucket}/x")


@pytest.mark.slow
def test_over_a_thousand_files_through_storage_that_fails_one_request_in_ten(
    tmp_path, minio, bucket
):
    records, proxy = prompts(1050), Proxy(minio["endpoint_url"], is_flaky=True)
    storage = storage_for(bucket, minio)
    with ThreadPoolExecutor(8) as pool:
        for record in records:
            pool.submit(
                storage.put, f"{bucket}/in/{record['id']}.jsonl", json.dumps(record).encode()
            )
    flaky = {"storage_options": minio | {"endpoint_url": proxy.url}}
    job = make_job(
        tmp_path, input={"path": f"{bucket}/in"} | flaky, output={"path": f"{bucket}/out"} | flaky
    )
    assert submit(job).exit_code == 0
    assert proxy.spoiled > 100
    assert_each_once(
        make_job(tmp_path, output={"path": f"{bucket}/out", "storage_options": minio}), records
    )
    proxy.shutdown()


@pytest.mark.slow
def test_replicas_that_start_together_fetch_a_model_once(tmp_path, minio, bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    storage, reads = storage_for(bucket, minio), []
    storage.put(f"{bucket}/model/model.safetensors", b"weights")
    read = storage.read
    monkeypatch.setattr(storage, "read", lambda *span: reads.append(span) or read(*span))
    job = make_job(tmp_path, input={"path": "in", "storage_options": minio})
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: local_copy(f"{bucket}/model", job), range(4)))
    assert (Path(folder, "model.safetensors").read_bytes(), len(reads)) == (b"weights", 1)
