"""When the fork server stands aside, and what a core takes over from its replica."""

import importlib
import os
import sys
from multiprocessing.forkserver import ForkServer

import psutil
import pytest

from batchgen.engines import EngineConfig
from batchgen.engines.vllm import launch as vllm_launch
from batchgen.engines.vllm import settings as vllm_settings
from tests.support.jobs import make_job, wait_for


@pytest.mark.parametrize(
    ("name", "value", "is_used"),
    [
        ("CUDA_VISIBLE_DEVICES", "0,1", True),
        ("CUDA_VISIBLE_DEVICES", "MIG-4f1c", False),
        ("NVIDIA_VISIBLE_DEVICES", "MIG-4f1c", False),
        ("VLLM_ENABLE_CUDA_COMPATIBILITY", "0", True),
        ("VLLM_ENABLE_CUDA_COMPATIBILITY", "True", False),
    ],
)
def test_no_server_is_started_for_a_gpu_that_a_fork_cannot_use(
    tmp_path, monkeypatch, name, value, is_used
):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr("platform.release", lambda: "6.8.0")
    # This process's own server may be running already, for other tests.
    monkeypatch.setattr(vllm_launch, "forkserver", ForkServer())
    before = set(psutil.Process().children())
    vllm_launch.begin_import(EngineConfig(make_job(tmp_path)))
    started = set(psutil.Process().children()) - before
    servers = [process for process in started if "vllm.preload" in command_of(process)]
    for server in servers:
        server.kill()  # long before it comes to vLLM
        server.wait()
    assert len(servers) == (1 if is_used else 0)


def command_of(process):
    """A process that is just starting has none for a moment."""
    return " ".join(wait_for(process.cmdline))


def describe_this_process():
    threads = sys.modules["torch"].get_num_threads()
    variables = [os.environ.get(name) for name in ("SET_LATER", "BATCHGEN_LOG_DIR")]
    is_loaded = "vllm.v1.engine.core" in sys.modules
    os.write(1, f"{threads} threads, {variables}, loaded: {is_loaded}".encode())


@pytest.mark.slow
@pytest.mark.vllm
def test_a_core_has_vllm_loaded_and_its_replicas_threads_variables_and_output(
    tmp_path, monkeypatch, capfd, forked_vllm
):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("SET_LATER", "yes")
    monkeypatch.delenv("BATCHGEN_LOG_DIR")
    starter = importlib.import_module("vllm.v1.engine.utils")
    with vllm_launch.forked_core(EngineConfig(make_job(tmp_path))):
        core = starter.get_mp_context().Process(target=describe_this_process)
    core.start()
    core.join()
    assert "3 threads, ['yes', None], loaded: True" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        ("HfHubHTTPError: Client error '429 Too Many Requests' for url", True),
        ("HfHubHTTPError: Server error '503 Service Unavailable' for url", True),
        ("DistNetworkError: EADDRINUSE, message: address already in use", True),
        ("HfHubHTTPError: Server error '500 Internal Server Error' for url", True),
        ("httpx.ReadTimeout: The read operation timed out", True),
        ("httpx.RemoteProtocolError: peer closed connection", True),
        ("ValueError: Free memory on device cuda:0 (3/79 GiB) on startup is less than", True),
        ("ValueError: Available memory on node 0 (1/8 GiB) on startup is less than desired", True),
        ("AssertionError: Error in memory profiling. Initial free memory 9 GiB", True),
        ("HfHubHTTPError: Client error '403 Forbidden' for url /a/m-500/config.json", False),
        ("ValueError: 2 GiB KV cache is needed, which is larger than the available", False),
        ("OutOfMemoryError: Tried to allocate 429 MiB", False),
    ],
)
def test_only_a_start_that_may_pass_is_tried_again(error, passes):
    assert vllm_settings.is_transient(error) == passes
