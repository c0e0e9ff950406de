"""When the fork server stands aside, and what a core takes over from its replica."""

import os
import sys
from unittest import mock

import pytest

from batchgen.engines import EngineConfig
from batchgen.engines.vllm import launch as vllm_launch
from batchgen.engines.vllm import settings as vllm_settings
from tests.support.jobs import make_job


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
    monkeypatch.setattr(vllm_launch, "forkserver", server := mock.Mock())
    vllm_launch.begin_import(EngineConfig(make_job(tmp_path)))
    assert server.ensure_running.called == is_used


def test_a_core_keeps_to_the_threads_that_vllm_gives_it(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setitem(sys.modules, "torch", torch := mock.Mock())
    core = vllm_launch._Process()
    core._environment, core._output = os.environ | {"OMP_NUM_THREADS": "3"}, mock.MagicMock()
    with mock.patch.dict(os.environ), mock.patch("os.dup2"):
        core.run()
    torch.set_num_threads.assert_called_once_with(3)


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
