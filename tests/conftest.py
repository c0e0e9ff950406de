import os
import uuid

import fsspec
import pytest
from hypothesis import HealthCheck, settings

from tests.support.jobs import started
from tests.support.minio import PROGRAM, running_minio
from tests.support.offline import go_offline
from tests.support.server import Server

go_offline()
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def no_run_left_behind():
    yield
    while started:
        started.pop().kill()


@pytest.fixture
def server():
    running = Server()
    yield running
    running.stop()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Its storage_options."""
    if not PROGRAM:
        pytest.skip("MinIO is not installed")
    with running_minio(tmp_path_factory.mktemp("minio")) as options:
        yield options


@pytest.fixture
def bucket(minio):
    name = f"b{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3", **minio).mkdir(name)
    return f"s3://{name}"
