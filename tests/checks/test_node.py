"""What is read from NVML."""

from types import SimpleNamespace

import pynvml
import pytest

from batchgen.checks.findings import Gpu
from batchgen.checks.node import inspect_node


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
