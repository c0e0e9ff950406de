"""Whole jobs on the code of the vLLM release that GPU users get, over the simulated accelerator."""

import os
import subprocess
import sys

import pytest

from tests.support.release_path import RELEASE, python_path, version

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif(not RELEASE.exists(), reason="The GPU release is not unpacked"),
]


def test_jobs_give_the_same_rows_on_both_paths(tmp_path):
    # In one cache, the two releases would each replace what the other knows of a model.
    own = {"PYTHONPATH": python_path(tmp_path), "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    environment = os.environ | own
    command = [sys.executable, "-m", "tests.support.gpu_release", tmp_path, version()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr.partition("nanobind")[0][-5000:]
    assert f"{tmp_path}/site/vllm/__init__.py" in done.stdout
