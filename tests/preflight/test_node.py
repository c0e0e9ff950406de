"""What is read from NVML, and from the disk."""

from types import SimpleNamespace

import pynvml
import pytest

from batchgen.preflight.findings import Gpu
from batchgen.preflight.node import inspect_node, missing_build_tools


def under_mig(handle):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


@pytest.mark.parametrize(
    ("memory", "gpus"),
    [(lambda handle: SimpleNamespace(total=80), [Gpu("H100", 80)] * 2), (under_mig, [])],
)
def test_memory_that_cannot_be_read_is_no_finding(monkeypatch, memory, gpus):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "H100",
        "nvmlDeviceGetMemoryInfo": memory,
    }
    for name, function in answers.items():
        monkeypatch.setattr(pynvml, name, function)
    assert inspect_node([]).gpus == gpus


def test_a_compiler_and_pythons_headers_are_looked_for(tmp_path, monkeypatch):
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert missing_build_tools() == ["a C compiler", "Python's headers"]
    (tmp_path / "Python.h").touch()
    (tmp_path / "clang").touch(0o755)
    assert missing_build_tools() == []
    monkeypatch.setenv("CC", "absent")
    assert inspect_node([]).missing_build_tools == ["a C compiler"]
