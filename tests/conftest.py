import os
import shutil
import subprocess
import uuid

import fsspec
import pytest
from hypothesis import HealthCheck, settings

from tests.support.jobs import ROOT, free_port, is_listening, started, wait_for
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
    program = shutil.which("minio", path=f"{ROOT}/.tools/minio/bin:{os.environ['PATH']}")
    if not program:
        pytest.skip("MinIO is not installed")
    port, login = (
        free_port(),
        {"MINIO_ROOT_USER": "test-user", "MINIO_ROOT_PASSWORD": "hush-hush-1"},
    )
    process = subprocess.Popen(
        [program, "server", tmp_path_factory.mktemp("minio"), "--address", f"127.0.0.1:{port}"],
        env=os.environ | login | {"MINIO_BROWSER": "off"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    wait_for(lambda: is_listening(port))
    yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test-user", "secret": "hush-hush-1"}
    process.kill()
    process.wait()


@pytest.fixture
def bucket(minio):
    name = f"b{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3", **minio).mkdir(name)
    return f"s3://{name}"
