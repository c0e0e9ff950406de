"""What another process is given with a command, and how a large one gets there."""

import pickle
from secrets import token_hex

import pytest

import batchgen
from batchgen import secrets
from batchgen.launch import jobs_api
from batchgen.launch.commands import Command
from batchgen.pool import credentials
from batchgen.pool.context import Context
from tests.support.in_process import submit
from tests.support.jobs import cli, job_file, make_job, prompts

AWS, REGION, HUB, KEY, HOOK = NAMES = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_REGION",
    "HF_TOKEN",
    "KEY",
    "HOOK",
)
SERVER = {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key_env": KEY}
BASE = {"input": "/in", "model": "served", "engine": SERVER, "output": "/out"}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in NAMES:
        monkeypatch.setenv(name, f"hush-{name}")


def shipped(name, **sections):
    return jobs_api._shipped(Command(name=name, job=batchgen.Job(**BASE | sections)))


@pytest.mark.parametrize(
    ("name", "sections", "expected"),
    [
        ("plan", {"output": "s3://b/out", "notify": {"url_env": HOOK}}, []),
        ("plan", {"model": "org/model"}, [HUB]),
        ("plan", {"model": "org/model", "output": "s3://b/out"}, [AWS, REGION, HUB]),
        ("plan", {"input": "hf://datasets/org/set"}, [HUB]),
        ("plan", {"input": "s3://b/in"}, [AWS, REGION]),
        ("plan", {"engine": {"type": "sagemaker", "endpoint_name": "e"}}, []),
        ("preview", {"output": "s3://b/out", "notify": {"url_env": HOOK}}, [KEY]),
        ("submit", {"model": "org/model", "notify": {"url_env": HOOK}}, [KEY, HOOK]),
        ("submit", {"output": "s3://b/out"}, [AWS, REGION, KEY]),
        (
            "submit",
            {"output": {"path": "s3://b/o", "storage_options": {"key": "k"}}},
            [REGION, KEY],
        ),
        ("submit", {"input": {"path": "/in", "media_paths": "s3://b/cats"}}, [AWS, REGION, KEY]),
        ("submit", {"input": {"path": "/in", "chunk": {"tokens": 9}}}, [HUB, KEY]),
        ("submit", {"engine": {"type": "sagemaker", "endpoint_name": "e"}}, [AWS, REGION]),
        ("submit", {"engine": {"type": "openai", "command": ["serve"]}}, [HUB]),
        ("submit", {"engine": {"type": "own:Engine"}}, [AWS, REGION, HUB]),
        ("submit", {"engine": {}, "model": "gpt2"}, [HUB]),
        ("submit", {"engine": {}, "model": "/models/m"}, []),
        ("submit", {"engine": {}, "model": "s3://b/m"}, [AWS, REGION]),
        ("submit", {"engine": {}, "model": {"name": "/m", "adapters": {"a": "org/a"}}}, [HUB]),
        (
            "submit",
            {"engine": {"args": {"speculative_config": {"model": "o/d"}}}, "model": "/m"},
            [HUB],
        ),
    ],
)
def test_a_cluster_gets_only_the_variables_that_the_command_needs(name, sections, expected):
    assert [one for one in NAMES if one in shipped(name, **sections).environment] == expected


def test_plan_is_not_given_the_login_to_the_output():
    output = {"path": "s3://b/out", "storage_options": {"secret": "hush-output"}}
    assert "hush" not in shipped("plan", output=output).pack()
    assert "hush-output" in shipped("submit", output=output).pack()


def test_workers_are_not_given_the_webhook():
    job = batchgen.Job(**BASE, notify={"url_env": HOOK})
    assert credentials.for_workers(job, "submit") == {KEY: "hush-KEY"}


@pytest.mark.slow
def test_ray_data_cannot_export_what_workers_are_told():
    from ray.data._internal.metadata_exporter import sanitize_for_struct

    told = Context(batchgen.Job(**BASE), {KEY: "hush"})
    assert "hush" not in str(sanitize_for_struct([told]))


def test_other_processes_learn_what_this_jobs_variables_stood_for_and_no_others(monkeypatch):
    loaded = {"MINE": "hush-mine", "ANOTHER_JOBS": "hush-theirs"}
    monkeypatch.setattr(secrets, "_expanded", loaded)
    command = shipped("submit", request={"params": {"user": "team hush-mine"}})
    packed, told = command.pack(), pickle.dumps(Context(command.job))
    for receive in (lambda: Command.unpack(packed), lambda: pickle.loads(told).enter()):
        loaded.clear()
        receive()
        assert secrets.expansions() == {"MINE": "hush-mine"}


@pytest.mark.slow
def test_a_job_too_large_for_a_variable_reaches_its_process(tmp_path):
    sections = {"engine": SERVER, "request": {"system": token_hex(400_000)}}
    submit(job := make_job(tmp_path, prompts(1), **sections))
    assert batchgen.submit(job).records.ok == 1
    assert "1 of 1 ok" in cli("submit", job_file(tmp_path, **sections), "--detach").stdout
