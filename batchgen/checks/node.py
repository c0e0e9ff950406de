"""Gathers one node's facts in a fraction of a second: it imports neither torch nor vLLM."""

import ctypes
import glob
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from batchgen.checks.findings import Gpu, NodeFacts
from batchgen.engines.vllm_settings import installed_version
from batchgen.version import __version__


def versions() -> dict[str, str]:
    found = {
        "batchgen": __version__,
        "python": platform.python_version(),
        "ray": importlib.metadata.version("ray"),
    }
    return found | ({"vllm": vllm} if (vllm := installed_version()) else {})


def inspect_node(paths: list[str]) -> NodeFacts:
    """`paths` are local ones that this node should see."""
    driver_cuda, gpus = _ask_driver()
    return NodeFacts(
        host=socket.gethostname(),
        versions=versions(),
        shared_memory_bytes=shutil.disk_usage("/dev/shm").total
        if os.path.isdir("/dev/shm")
        else None,
        has_nvidia_device=bool(gpus or glob.glob("/dev/nvidia[0-9]*")),
        driver_cuda=driver_cuda,
        torch_cuda=_torch_cuda(),
        gpus=gpus,
        unseen_paths=[path for path in paths if not os.path.exists(path)],
    )


def _torch_cuda() -> int | None:
    spec = importlib.util.find_spec("torch")
    with suppress(OSError):
        if spec and spec.origin:
            source = Path(spec.origin).with_name("version.py").read_text()
            if found := re.search(r"^cuda\b.*= ['\"](\d+)\.", source, re.M):
                return int(found[1])
    return None


def _ask_driver() -> tuple[int | None, list[Gpu]]:
    """Neither call creates a CUDA context."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None, []
    gpus: list[Gpu] = []
    with suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            handle, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
            memory = (ctypes.c_ulonglong * 3)()  # total, free, used
            while nvml.nvmlDeviceGetHandleByIndex_v2(len(gpus), ctypes.byref(handle)) == 0:
                nvml.nvmlDeviceGetName(handle, name, len(name))
                nvml.nvmlDeviceGetMemoryInfo(handle, memory)
                gpus.append(Gpu(name.value.decode(), memory[0]))
            nvml.nvmlShutdown()
    # A toolkit's stub library loads, but has no driver behind it.
    return version.value // 1000 or None, gpus
