"""The job of `make quickstart`, by the real command, with real vLLM in a Ray of its own."""

import os
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

import batchgen
from tests.support.jobs import ROOT, is_alive, rows_of, start_cli, wait_for
from tests.support.vllm_forks import LIGHT

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def has_engine_core(processes):
    with suppress(psutil.NoSuchProcess):
        return any(process.name().startswith("VLLM::Engine") for process in processes)
    return False


def write_next_step():
    """A second job on the same engine. A command of its own would cost another start."""
    step = yaml.safe_load(Path("jobs/quickstart.yaml").read_text())
    step["input"] = {"path": "../out/quickstart", "allow_cut": True}
    step["request"] = {"prompt": "Go on: {{ text }}", "params": {"max_tokens": 1}}
    step["output"] = "../out/next"
    Path("jobs/next.yaml").write_text(yaml.safe_dump(step))


def test_the_quickstart_takes_the_direct_path_and_a_chain_loads_its_model_once(
    tmp_path, monkeypatch, capsys
):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHGEN_LOG_DIR", str(tmp_path / "logs"))
    write_next_step()
    printed = tmp_path / "printed"
    with printed.open("w") as file:
        words = "submit", "jobs/quickstart.yaml", "jobs/next.yaml"
        process = start_cli(*words, env=os.environ | LIGHT, stdout=file, stderr=file)
    family = []
    while not has_engine_core(family):
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        assert process.returncode is None, printed.read_text()
        family = psutil.Process(process.pid).children(recursive=True)
    assert process.wait(900) == 0, printed.read_text()
    wait_for(lambda: not any(map(is_alive, family)), timeout=60)

    for output in ("out/quickstart", "out/next"):
        summary = batchgen.status(output)
        assert (summary.records.ok, summary.paths.direct, summary.paths.serving) == (6, 6, 0)
    [log] = (tmp_path / "logs").iterdir()
    assert log.read_text().count("Initializing a V1 LLM engine") == 1

    monkeypatch.setattr(sys, "argv", ["show_answers.py", "out/quickstart"])
    runpy.run_path("jobs/show_answers.py")
    shown = capsys.readouterr().out
    assert all(row["text"] and row["text"] in shown for row in rows_of("out/quickstart"))
