"""What the commands ask of warm engines. The engines themselves are tested with their owner."""

import json
from datetime import datetime

import pytest
from click.testing import CliRunner

import batchgen
from batchgen import api
from batchgen.cli import running
from batchgen.cli.main import main
from batchgen.launch import warm
from batchgen.launch.commands import Command, Outcome
from tests.support.jobs import job_file, make_job, prompts


def typed(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def asked(monkeypatch):
    """Collects `keep_warm_s` of each job, as the process that runs it would get it."""
    seconds = []

    def take(command, *_):
        seconds.extend(job.engine.keep_warm_s for job in Command.unpack(command.pack()).jobs)
        return Outcome(exit_code=1, error="Not run.")

    monkeypatch.setattr(running, "_run", take)
    monkeypatch.setattr(api, "run_in_child", take)
    return seconds


def test_the_flag_sets_the_key_on_every_job(tmp_path, asked):
    job = job_file(tmp_path, prompts(1), engine={"keep_warm_s": 5})
    typed("submit", job, job, "--keep-warm", 60)
    typed("retry", job, "--keep-warm", 0.5)
    typed("preview", job, "--keep-warm", 0, "--address", "auto")
    typed("preview", job)
    assert asked == [60, 60, 0.5, 0, 5]


@pytest.mark.parametrize("function", [batchgen.submit, batchgen.retry])
def test_python_sets_it_on_a_copy_of_a_job(tmp_path, asked, function):
    with pytest.raises(batchgen.BatchgenError, match="Not run"):
        function(job := make_job(tmp_path, prompts(1)), keep_warm=60)
    assert asked == [60] and job.engine.keep_warm_s == 0
    for wrong in (-1, float("inf"), float("nan"), True, "10m"):
        with pytest.raises(batchgen.UsageError, match="takes seconds"):
            function(job, keep_warm=wrong)


@pytest.mark.parametrize("way", [("--keep-warm", 60), ("--set", "engine.keep_warm_s=60")])
@pytest.mark.parametrize("command", ["submit", "retry", "preview"])
def test_it_is_refused_with_an_address(tmp_path, asked, command, way):
    done = typed(command, job_file(tmp_path, prompts(1)), *way, "--address", "auto")
    assert done.exit_code == 2 and "private Ray of one machine" in done.stderr and not asked


def test_it_is_refused_in_a_plain_ray_job(tmp_path, asked, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    done = typed("submit", job_file(tmp_path, prompts(1)), "--keep-warm", 60)
    assert done.exit_code == 2 and "in a Ray job" in done.stderr and not asked


def test_engines_lists_them_and_stops_the_idle(monkeypatch):
    same = {"type": "vllm", "replicas": 2, "gpus": 0.5, "owner_pid": 7}
    found = [
        warm.WarmEngine(model="org/busy", jobs=["tickets"], until=None, **same),
        warm.WarmEngine(
            model="idle", jobs=[], until=datetime(2030, 1, 2, 3, 4).astimezone(), **same
        ),
    ]
    monkeypatch.setattr(warm, "list_engines", lambda: list(found))
    monkeypatch.setattr(warm, "stop_idle", lambda: len([found.pop()]))
    assert typed("engines").stdout.splitlines()[1:] == [
        "org/busy  vllm  2         0.5   7        running tickets",
        "idle      vllm  2         0.5   7        idle, warm until 2030-01-02 03:04:00",
    ]
    left = json.loads(typed("engines", "--stop", "--json").stdout)
    assert [one["model"] for one in left] == ["org/busy"]
    assert typed("engines", "--stop").stdout == "Idle engines ended: 1\nNo engine is warm.\n"
