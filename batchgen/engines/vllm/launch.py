"""Starts vLLM's core from a fork server, and one at a time on a shared GPU.

Inside a Ray actor vLLM would spawn its core, which would import all of vLLM again, and again at
every restart. The server imports vLLM while the replica does. It has not touched a GPU, so forking
it is as safe as the fork that vLLM makes by default in a plain program.
"""

import os
import platform
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any

from filelock import FileLock

from batchgen.engines import models
from batchgen.engines.base import EngineConfig
from batchgen.engines.vllm import settings as vllm_settings
from batchgen.spec.job import EngineSpec

# vLLM sets this variable itself, so it is read before vLLM is imported.
_USER_CHOSE_METHOD = "VLLM_WORKER_MULTIPROC_METHOD" in os.environ


class _Process(ForkServerProcess):
    """Takes its variables and its output from the replica, as a child of the replica would."""

    def start(self) -> None:
        self._environment = dict(os.environ)
        with Connection(os.dup(2), readable=False) as self._output:
            super().start()

    def run(self) -> None:
        # Only what differs is touched: vLLM finds the process's title by where the variables lie.
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        changed = dict(self._environment.items() - os.environ.items())
        os.environ.update(changed)
        # vLLM caps the threads that load weights with this, which torch read as it was imported.
        if (threads := changed.get("OMP_NUM_THREADS", "")).isdecimal():
            sys.modules["torch"].set_num_threads(int(threads))
        with self._output:
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


def wants_cuda_compatibility() -> bool:
    return os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")


def _gpu_needs_new_process() -> bool:
    """vLLM sets the compatibility libraries' path, which only a process's start reads.

    To count MIG devices torch starts CUDA, which no fork survives. Nor does NVML under WSL.
    """
    devices = (os.environ.get(f"{whose}_VISIBLE_DEVICES", "") for whose in ("CUDA", "NVIDIA"))
    return (
        wants_cuda_compatibility()
        or any("MIG-" in names for names in devices)
        or "microsoft" in platform.release().lower()
    )


def _applies(config: EngineConfig) -> bool:
    """NUMA binding needs a spawned process. Ray and data parallelism are left to vLLM."""
    return (
        vllm_settings.is_known_release()
        and not _USER_CHOSE_METHOD
        and not _gpu_needs_new_process()
        and not config.spans_nodes
        and config.engine.data_parallel_size == 1
        and not config.engine.args.get("numa_bind")
        and config.engine.args.get("distributed_executor_backend") != "ray"
    )


def begin_import(config: EngineConfig) -> None:
    """Returns at once. The server goes on importing, and ends with this process."""
    if _applies(config):
        forkserver.set_forkserver_preload(["batchgen.engines.vllm.preload"])
        forkserver.ensure_running()


@contextmanager
def forked_core(config: EngineConfig) -> Iterator[None]:
    """An engine that is built in here takes its core from the server."""
    if not _applies(config):
        yield
        return
    starter: Any = sys.modules["vllm.v1.engine.utils"]
    original, starter.get_mp_context = starter.get_mp_context, _Context
    try:
        yield
    finally:
        starter.get_mp_context = original


def turn_on_gpu(spec: EngineSpec) -> AbstractContextManager[Any]:
    """Replicas on one GPU start in turn, since vLLM measures the memory that a start takes."""
    if not (devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return nullcontext()
    # Replicas that compile into one folder at the same time spoil each other's files.
    root = models.cache_folder() / f"vllm-gpu-{devices.partition(',')[0]}"
    os.environ.setdefault("VLLM_CACHE_ROOT", str(root))
    if spec.sharers == 1:
        return nullcontext()
    return FileLock(f"{root}-{socket.gethostname()}.lock")
