"""Faults of a bucket that pass, and must end no job."""

import json
import os
import time
from contextlib import contextmanager
from types import SimpleNamespace

import google.auth
import pytest
import tenacity
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError

from batchgen.errors import AccessDeniedError, StorageError
from batchgen.storage import bucket
from batchgen.storage.disk import Disk
from batchgen.storage.gcs import Gcs
from tests.support.gate import gate

URL = "gs://prompts/a"
UNAUTHORIZED = (
    401,
    {},
    json.dumps({"error": {"code": 401, "message": "Invalid Credentials"}}).encode(),
)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Pauses between tries move it, and take no time."""
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds

    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep, time=time.time)
    monkeypatch.setattr(tenacity, "time", fake)
    monkeypatch.setattr(tenacity.nap, "time", fake)
    return clock


@contextmanager
def store(decide, **options):
    """It has taken every request that `decide` does not answer."""
    with gate("http://unused", lambda request: decide(request) or (204, {}, b"")) as url:
        yield Gcs({"endpoint_url": url, "project": "test"} | options)


class Token(Credentials):
    """Is asked for anew at each request."""

    valid = False

    def __init__(self, is_available):
        super().__init__()
        self._is_available = is_available

    def refresh(self, request):
        if not self._is_available():
            raise RefreshError("The token's server did not answer.")
        self.token = "fresh"


def needs_token(request):
    return None if request.headers.get("Authorization") == "Bearer fresh" else UNAUTHORIZED


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_one_401_from_gcs_is_tried_again(earlier_calls):
    replies = [None] * earlier_calls + [UNAUTHORIZED, None]
    with store(lambda request: replies.pop(0), token="anon") as storage:
        for _ in range(earlier_calls + 1):
            storage.delete(URL)
    assert not replies


def test_gcs_waits_for_a_token_that_cannot_be_refreshed_for_a_while(clock):
    token = Token(lambda: not 100 <= clock.now < 130)
    with store(needs_token, token=token) as storage:
        storage.delete(URL)
        clock.now = 100
        storage.delete(URL)
    assert clock.now >= 130


def test_gcs_does_not_stay_anonymous_because_it_found_no_token_at_first(clock, monkeypatch):
    def default(**_):
        if clock.now < 5:
            raise DefaultCredentialsError("There are none yet.")
        return Token(lambda: True), "test"

    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(google.auth, "default", default)
    with store(needs_token) as storage:
        storage.delete(URL)


@pytest.mark.parametrize(("status", "max_wait_s"), [(401, 12), (403, 0)])
def test_credentials_that_never_work_are_named(clock, status, max_wait_s):
    with (
        store(lambda request: (status, {}, b"{}"), token="anon") as storage,
        pytest.raises(AccessDeniedError, match="Check the credentials"),
    ):
        storage.delete(URL)
    assert clock.now <= max_wait_s


@pytest.mark.parametrize("failures", [1, 1000])
def test_patience_with_a_long_upload_counts_from_its_first_failure(
    tmp_path, clock, monkeypatch, failures
):
    tries = []

    def put_file(*places):
        tries.append(places)
        clock.now += 10 * bucket.PATIENCE_S
        if len(tries) <= failures:
            raise ConnectionResetError

    (file := tmp_path / "large").touch()
    with store(lambda request: None, token="anon") as storage:
        monkeypatch.setattr(storage._fs, "put_file", put_file)
        if failures == 1:
            storage.upload(file, URL)
        else:
            with pytest.raises(StorageError):
                storage.upload(file, URL)
    assert len(tries) == 2


def test_a_file_is_on_the_disk_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    old, new, synced = tmp_path / "old", tmp_path / "new", []
    old.write_bytes(b"old")
    new.write_bytes(b"longer")
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, old.read_bytes()))
    )
    Disk().upload(new, str(old))
    assert (len(b"longer"), b"old") in synced
    assert old.read_bytes() == b"longer"
