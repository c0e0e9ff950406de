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
import sysconfig
from contextlib import suppress
from pathlib import Path

import pynvml

from batchgen.engines.vllm.launch import wants_cuda_compatibility
from batchgen.engines.vllm.settings import installed_version
from batchgen.preflight.findings import Gpu, NodeFacts
from batchgen.storage import aws_keys
from batchgen.version import __version__


def versions() -> dict[str, str]:
    installed = {
        "batchgen": __version__,
        "python": platform.python_version(),
        "ray": importlib.metadata.version("ray"),
    }
    if vllm := installed_version():
        installed["vllm"] = vllm
    return installed


def inspect_node(paths: list[str], with_aws_keys: bool = False) -> NodeFacts:
    """`paths` are local ones that this node should see."""
    gpus = _gpus()
    return NodeFacts(
        host=socket.gethostname(),
        versions=versions(),
        shared_memory_bytes=_shared_memory_bytes(),
        has_nvidia_device=bool(gpus or glob.glob("/dev/nvidia[0-9]*")),
        driver_cuda=_driver_cuda(),
        torch_cuda=_torch_cuda(),
        gpus=gpus,
        unseen_paths=[path for path in paths if not os.path.exists(path)],
        has_lasting_aws_keys=aws_keys.has_lasting_keys() if with_aws_keys else None,
        has_cuda_compatibility=wants_cuda_compatibility(),
        missing_build_tools=missing_build_tools(),
    )


def missing_build_tools() -> list[str]:
    """Triton compiles a module for the GPU's driver when vLLM starts. This looks where it does."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # Debian's default scheme points to /usr/local, where its headers are not.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        listed = os.environ.get(variable, "").split(os.pathsep)
        folders += [folder for folder in listed if folder]
    missing = []
    if not any(shutil.which(compiler) for compiler in compilers):
        missing.append("a C compiler")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        missing.append("Python's headers")
    return missing


def _shared_memory_bytes() -> int | None:
    if not os.path.isdir("/dev/shm"):
        return None
    return shutil.disk_usage("/dev/shm").total


def _torch_cuda() -> int | None:
    """Reads the major version of CUDA from torch's source, since an import takes seconds."""
    spec = importlib.util.find_spec("torch")
    with suppress(OSError):
        if spec and spec.origin:
            source = Path(spec.origin).with_name("version.py").read_text()
            if match := re.search(r"^cuda\b.*= ['\"](\d+)\.", source, re.M):
                return int(match[1])
    return None


def _driver_cuda() -> int | None:
    """Asks the library that torch will load. The call creates no CUDA context."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000  # CUDA 12.4 is 12040
    # It is 0 for a toolkit's stub library too, which loads but has no driver behind it.
    return major or None


def _gpus() -> list[Gpu]:
    """Returns no GPUs where NVML is absent, or will not give their memory, as under MIG."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Gpu(pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlDeviceGetMemoryInfo(gpu).total)
                for gpu in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    return []
