import os
import subprocess
import sys
import uuid
from unittest import mock

import fsspec
import pytest
from hypothesis import HealthCheck, settings

from batchgen.spec.job import OutputSpec
from batchgen.state.output import Output
from tests.support.cluster import Cluster
from tests.support.jobs import free_port, is_listening, started, wait_for
from tests.support.minio import PROGRAM, running_minio
from tests.support.offline import go_offline
from tests.support.server import Server
from tests.support.warm_ray import WarmRay

pytest_plugins = ["tests.support.clock", "tests.support.overheads", "tests.support.shared_vllm"]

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


_held = {}  # what the tests of one group share; it ends with the group, since an idle Ray costs CPU
# These run in turn in one process. A node that starts while two other Rays are busy gives up.
_RAY_GROUPS = ["cluster", "test_autoscaling", "warm", "TestOneOwner"]
_DEAR_IMPORTS = {"torch", "transformers", "vllm"}  # together, 20 s of CPU in each process


def group_of(item):
    if "cluster" in item.fixturenames:
        return "cluster"
    if "shared_ray" in item.fixturenames:
        return "warm"
    if item.get_closest_marker("vllm"):
        return "vllm"
    return item.cls.__name__ if item.cls else item.path.stem


def order_of(item):
    """Ray and vLLM, then files with slow tests, then the quick files, which fill the gaps."""
    group = group_of(item)
    if group in _RAY_GROUPS:
        ends_the_warm_owner = group == "warm" and item.path.stem == "test_warm"
        return 0, _RAY_GROUPS.index(group), ends_the_warm_owner
    if group == "vllm":
        return (1,)
    return (2,) if item.get_closest_marker("slow") else (3,)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the users of a Ray in one process, and vLLM's, so that each starts once."""
    for item in items:
        group = group_of(item)
        item.add_marker(pytest.mark.xdist_group("ray" if group in _RAY_GROUPS else group))
    items.sort(key=order_of)


def dear_imports():
    return _DEAR_IMPORTS & sys.modules.keys()


def pytest_collection_finish():
    if found := dear_imports():
        raise pytest.UsageError(f"A test file imports {sorted(found)}. Import inside the test.")


@pytest.fixture(autouse=True)
def no_dear_import_in_a_quick_test(request):
    before = dear_imports()
    yield
    if not request.node.get_closest_marker("slow"):
        assert dear_imports() == before, "Mark this test as slow."


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or group_of(nextitem) != group_of(item):
            pytest_sessionfinish()


def pytest_sessionfinish():
    while _held:
        _held.popitem()[1].close()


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
def gcs():
    """The storage_options of an emulator that has the bucket `prompts`."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-q", "-M"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--default-bucket", "prompts"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: is_listening(port))
            yield {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
        finally:
            process.kill()


@pytest.fixture
def bucket(minio):
    name = f"b{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3", **minio).mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def stored(request, tmp_path):
    """An empty output folder, on each kind of storage."""
    if request.param == "disk":
        return Output.open(OutputSpec(path=str(tmp_path)))
    options = request.getfixturevalue("minio")
    return Output.open(
        OutputSpec(path=request.getfixturevalue("bucket") + "/o", storage_options=options)
    )


@pytest.fixture(scope="session")
def private_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("not-shared")


@pytest.fixture
def cluster(private_folder):
    """A head, and one node with six GPUs. Nodes that a test adds leave when it ends."""
    if Cluster not in _held:
        _held[Cluster] = Cluster()
        _held[Cluster].add_node(6, hiding=private_folder)
    shared = _held[Cluster]
    yield shared
    for node in shared.workers[1:]:
        shared.retire_node(node)


@pytest.fixture
def shared_ray(monkeypatch):
    """The test's commands start no Ray of their own, unless it changes their environment."""
    if WarmRay in _held and not _held[WarmRay].is_alive:
        _held.pop(WarmRay).close()
    if WarmRay not in _held:
        _held[WarmRay] = WarmRay()
    monkeypatch.setenv("BATCHGEN_RUN_DIR", _held[WarmRay].folder)
    return _held[WarmRay]


@pytest.fixture(autouse=True)
def restored_environment():
    with mock.patch.dict(os.environ):  # vLLM sets variables, which later tests must not see
        yield
