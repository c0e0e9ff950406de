"""Whole jobs on the code of the vLLM release that GPU users get, over the simulated accelerator."""

import os
import subprocess
import sys

import pytest

from tests.support.release_path import RELEASE, python_path, version

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not RELEASE.exists(), reason="The GPU release is not unpacked"),
]


def test_jobs_give_the_same_rows_on_both_paths(tmp_path):
    environment = os.environ | {"PYTHONPATH": python_path(tmp_path)}
    command = [sys.executable, "-m", "tests.support.gpu_release", tmp_path, version()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr.partition("nanobind")[0][-5000:]
    assert f"{tmp_path}/site/vllm/__init__.py" in done.stdout
