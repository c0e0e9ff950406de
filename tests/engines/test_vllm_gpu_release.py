"""Whole jobs on the code of the vLLM release that GPU users get, over the simulated accelerator."""

import os
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from tests.support.jobs import ROOT

RELEASE = ROOT / ".tools" / "vllm-gpu"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not RELEASE.exists(), reason="The GPU release is not unpacked"),
]


@pytest.fixture
def version():
    (release,) = distributions(name="vllm", path=[str(RELEASE)])
    return f"{release.version}+cpu"


@pytest.fixture
def environment(tmp_path, version):
    """Installs the release's code as a CPU build, with a plugin that names its platform."""
    (info := tmp_path / "site" / f"vllm-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nkernelless = plugin:name\n")
    platform = "tests.support.kernelless_platform.Kernelless"
    (info.parent / "plugin.py").write_text(f"def name(): return {platform!r}")
    (info.parent / "vllm").symlink_to(RELEASE / "vllm")
    return os.environ | {"PYTHONPATH": f"{info.parent}:{ROOT}"}


def test_jobs_give_the_same_rows_on_both_paths(tmp_path, environment, version):
    command = [sys.executable, "-m", "tests.support.gpu_release", tmp_path, version]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr.partition("nanobind")[0][-5000:]
    assert f"{tmp_path}/site/vllm/__init__.py" in done.stdout
