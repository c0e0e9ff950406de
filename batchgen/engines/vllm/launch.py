"""Starts vLLM's core from a fork server, and one at a time on a shared GPU.

Inside a Ray actor vLLM would spawn its core, which would import all of vLLM again, and again at
every restart. The fork server imports vLLM while the replica does. It has not touched a GPU, so
forking it is as safe as the fork that vLLM makes by default in a plain program.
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
        # Only variables that differ are set. To set the process's title, vLLM needs the others to
        # be where they were in memory.
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        changed = dict(self._environment.items() - os.environ.items())
        os.environ.update(changed)
        # vLLM sets this to cap the threads that load weights. torch has already read the old value.
        threads = changed.get("OMP_NUM_THREADS", "")
        if threads.isdecimal():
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
    # vLLM sets the compatibility libraries' path, which a process reads only as it starts.
    if wants_cuda_compatibility():
        return True
    # To count MIG devices torch starts CUDA, which does not survive a fork.
    for variable in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        if "MIG-" in os.environ.get(variable, ""):
            return True
    # Under WSL, NVML does not survive one either.
    return "microsoft" in platform.release().lower()


def _can_use_fork_server(config: EngineConfig) -> bool:
    if _USER_CHOSE_METHOD or not vllm_settings.is_known_release():
        return False
    spec = config.engine
    if _gpu_needs_new_process() or spec.args.get("numa_bind"):  # NUMA binding needs one too
        return False
    # With Ray or data parallelism, vLLM is left to start its processes in its own way.
    uses_ray = config.spans_nodes or spec.args.get("distributed_executor_backend") == "ray"
    return not uses_ray and spec.data_parallel_size == 1


def begin_import(config: EngineConfig) -> None:
    """Starts the fork server, and returns while it imports vLLM. It ends with this process."""
    if _can_use_fork_server(config):
        forkserver.set_forkserver_preload(["batchgen.engines.vllm.preload"])
        forkserver.ensure_running()


@contextmanager
def forked_core(config: EngineConfig) -> Iterator[None]:
    """An engine that is built in here gets its core from the fork server."""
    if not _can_use_fork_server(config):
        yield
        return
    engine_utils: Any = sys.modules["vllm.v1.engine.utils"]
    original = engine_utils.get_mp_context
    engine_utils.get_mp_context = _Context
    try:
        yield
    finally:
        engine_utils.get_mp_context = original


def gpu_start_lock(spec: EngineSpec) -> AbstractContextManager[Any]:
    """Replicas on one GPU start one at a time, since vLLM measures the memory that a start takes.

    It also gives each GPU its own folder for vLLM's cache. Replicas that compile into one folder at
    the same time spoil each other's files.
    """
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not devices:
        return nullcontext()
    first_device = devices.partition(",")[0]
    cache_root = models.cache_folder() / f"vllm-gpu-{first_device}"
    os.environ.setdefault("VLLM_CACHE_ROOT", str(cache_root))
    if spec.sharers == 1:
        return nullcontext()
    return FileLock(f"{cache_root}-{socket.gethostname()}.lock")
