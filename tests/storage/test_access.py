"""The least policy, keys that expire, and what real clouds do to objects."""

import gzip
import json
import os
import re
from contextlib import ExitStack
from functools import cache

import pytest

import batchgen
from batchgen.errors import AccessDeniedError, StorageError, UsageError
from batchgen.pool.context import Context
from batchgen.storage import aws_keys, opening
from batchgen.storage import bucket as bucket_module
from batchgen.storage.opening import bucket_for, storage_for
from tests.support.allowance import Allowance, client_of, while_running
from tests.support.gate import gate
from tests.support.in_process import submit, typed
from tests.support.jobs import (
    ROOT,
    assert_each_once,
    cli,
    finish,
    job_file,
    make_job,
    prompts,
    rows_of,
    start_cli,
)
from tests.support.minio import session_keys
from tests.support.server import error, prompt_of

pytestmark = pytest.mark.slow

EXPIRED = 400, {}, b"<Error><Code>ExpiredToken</Code><Message>Expired.</Message></Error>"


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def least_policy(bucket):
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/storage.md").read_text(), re.S)
    return json.loads(text.replace("acme", bucket.removeprefix("s3://")))


def as_file(keys):
    return "[default]\n" + "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())


@pytest.fixture
def expiring(minio):
    """Returns a map from keys that S3 takes for expired to their refusals, and its address."""
    expired = {}

    def decide(request):
        for key in list(expired):
            if key in request.headers["Authorization"]:
                expired[key] += 1
                return EXPIRED
        return None

    with gate(minio["endpoint_url"], decide) as url:
        yield expired, url


def test_the_manuals_least_policy_is_enough(tmp_path, minio, bucket, server, monkeypatch):
    storage_for(bucket, minio).put(f"{bucket}/prompts/a.jsonl", lines(records := prompts(60)))
    os.environ.update(session_keys(minio, least_policy(bucket)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio["endpoint_url"])
    # A client keeps the keys that it was made with, so this test shares none with another.
    monkeypatch.setattr(opening, "_bucket", cache(opening._bucket.__wrapped__))
    places = {"input": f"{bucket}/prompts/", "output": f"{bucket}/answers/"}
    job = job_file(tmp_path, engine=client_of(server), retry={"max_attempts": 1}, **places)
    allowance = Allowance(server)
    allowance.grant(20)
    stopped = cli("submit", job, "--set", "limits.max_tokens=50", code=1).stderr
    assert "limits.max_tokens" in stopped and "will stop when they expire" in stopped
    server.script = lambda body, _: error(500, "no") if prompt_of(body) == "p57" else None
    typed("submit", job, "--set", "output.max_failed_fraction=0", code=3)
    server.script = lambda *_: None
    typed("retry", job)
    typed("export", job, f"{bucket}/answers/all.jsonl")
    assert "limits.max_tokens" in typed("logs", job)
    typed("clean", job)
    assert_each_once(job, records)
    assert "Check the credentials" in typed("status", f"{bucket}/other", code=1)


@pytest.mark.parametrize("first_in", ["the file", "variables"])
def test_keys_that_are_replaced_during_a_run_are_picked_up(
    tmp_path, minio, bucket, server, expiring, first_in
):
    storage_for(bucket, minio).put(f"{bucket}/prompts/a.jsonl", lines(records := prompts(20)))
    old, new = (session_keys(minio, least_policy(bucket)) for _ in range(2))
    (file := tmp_path / "credentials").write_text(as_file(old if first_in == "the file" else new))
    expired, url = expiring
    user = os.environ | {"AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_ENDPOINT_URL": url}
    places = {"input": f"{bucket}/prompts", "output": f"{bucket}/answers"}
    job = job_file(tmp_path, engine=client_of(server), **places)
    allowance = Allowance(server)
    driver = start_cli("submit", job, env=user | (old if first_in == "variables" else {}))
    allowance.until_spent(driver)
    expired[old["AWS_ACCESS_KEY_ID"]] = 0
    allowance.release()
    if first_in == "the file":  # and whatever renews it is late
        while_running(driver, lambda: sum(expired.values()) > 5)
        file.write_text(as_file(new))
    assert "expire" not in finish(driver).stderr
    assert any(expired.values())
    output = {"path": f"{bucket}/answers", "storage_options": minio}
    assert_each_once(make_job(tmp_path, output=output), records)


def test_a_ray_worker_turns_to_the_file_when_its_jobs_keys_expire(
    tmp_path, minio, bucket, expiring, monkeypatch
):
    old, new = (session_keys(minio, least_policy(bucket)) for _ in range(2))
    (file := tmp_path / "credentials").write_text(as_file(new))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    expired, url = expiring
    place = {"path": f"{bucket}/answers", "storage_options": {"endpoint_url": url}}
    job = Context(make_job(tmp_path, output=place), old).join()
    storage = storage_for(bucket, job.output.storage_options)
    storage.put(f"{bucket}/answers/a", b"before")
    expired[old["AWS_ACCESS_KEY_ID"]] = 0
    storage.put(f"{bucket}/answers/a", b"after")
    assert any(expired.values())
    assert storage.read(f"{bucket}/answers/a") == b"after"


def test_a_nodes_own_keys_come_back_when_the_submitters_expire(
    minio, bucket, expiring, monkeypatch
):
    monkeypatch.setattr(aws_keys, "_own", {})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio["secret"])
    aws_keys.lend(lent := session_keys(minio, least_policy(bucket)))
    expired, url = expiring
    storage = storage_for(bucket, {"endpoint_url": url})
    with pytest.raises(AccessDeniedError):
        storage.put(f"{bucket}/outside", b"")
    expired[lent["AWS_ACCESS_KEY_ID"]] = 0
    assert storage.stat(f"{bucket}/outside") is None
    storage.put(f"{bucket}/outside", b"")


@pytest.mark.parametrize("checksum", [{"ChecksumAlgorithm": "SHA256"}, {}])
def test_the_same_bytes_under_kms_are_no_change_if_there_is_a_checksum(
    tmp_path, minio, bucket, checksum
):
    quiet = {"config_kwargs": {"request_checksum_calculation": "when_required"}}
    system = bucket_for(bucket, minio | quiet).filesystem()

    def write(records):
        place = {"Bucket": bucket.removeprefix("s3://"), "Key": "in/a.jsonl"}
        sealed = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "test"}
        return system.call_s3("put_object", Body=lines(records), **place, **sealed, **checksum)[
            "ETag"
        ]

    first = write(prompts(3))
    submit(job := make_job(tmp_path, input={"path": f"{bucket}/in", "storage_options": minio}))
    assert write(prompts(3)) != first
    with ExitStack() as expected:
        if not checksum:
            expected.enter_context(pytest.raises(UsageError, match="changed"))
        assert submit(job, lambda config: pytest.fail("an engine was started")).exit_code == 0
    write(prompts(3, "q"))
    with pytest.raises(UsageError, match="changed"):
        submit(job)


@pytest.mark.parametrize("count", [1, 300])
def test_a_gcs_object_that_is_stored_gzip_encoded_is_read(tmp_path, gcs, count):
    records = [{"prompt": os.urandom(4000).hex()} for _ in range(count)]
    packed = gzip.compress(lines(records))
    storage_for("gs://prompts", gcs).put("gs://prompts/in/a.jsonl", packed)

    def transcode(request):
        """GCS sends the stored bytes to a client that takes gzip, and unpacks them for others."""
        if "alt=media" not in request.path:
            return None
        if "gzip" not in request.headers.get("Accept-Encoding", ""):
            return 200, {}, gzip.decompress(packed)
        first, last = re.findall(r"\d+", request.headers.get("Range", f"0-{len(packed)}"))
        return 200, {"Content-Encoding": "gzip"}, packed[int(first) : int(last) + 1]

    with gate(gcs["endpoint_url"], transcode) as url:
        options = gcs | {"endpoint_url": url}
        submit(
            job := make_job(tmp_path, input={"path": "gs://prompts/in", "storage_options": options})
        )
    assert [row["text"] for row in rows_of(job)] == [f"re: {r['prompt']}" for r in records]


def test_gcs_is_tried_only_as_long_as_batchgen_says(tmp_path, gcs, monkeypatch):
    monkeypatch.setattr(bucket_module, "FIRST_CONTACT_PATIENCE_S", 0)
    tries = []
    with gate(gcs["endpoint_url"], lambda request: tries.append(1) or (503, {}, b"{}")) as url:
        storage = storage_for("gs://prompts", gcs | {"endpoint_url": url})
        with pytest.raises(StorageError):
            storage.read("gs://prompts/a")
    assert len(tries) == 1
    # The emulator ignores conditional writes.
    output = {"path": "gs://prompts/out", "storage_options": gcs, "single_writer": True}
    submit(job := make_job(tmp_path, prompts(2), output=output))
    assert batchgen.read_results(job).count_rows() == 2
