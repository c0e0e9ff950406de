"""Engines that are kept between commands, on one made-up GPU."""

import json
import os
import shutil
import signal
import tempfile
import time
from unittest import mock

import psutil
import pytest

import batchgen
from batchgen.errors import UsageError
from batchgen.launch import warm
from batchgen.storage.opening import storage_for
from tests.support.jobs import (
    cli,
    finish,
    is_alive,
    job_file,
    prompts,
    rows_of,
    start_cli,
    wait_for,
)

ENGINE = """
import asyncio, os, pathlib
from batchgen.engines import Engine

class Noting(Engine):
    async def start(self):
        print("Loading", os.getpid())

    async def stop(self):
        pathlib.Path(__file__).with_name("stopped").write_text(str(os.getpid()))

    async def send(self, request):
        prompt = request.body["messages"][-1]["content"]
        while prompt.startswith("held") and pathlib.Path(__file__).with_name("gate").exists():
            await asyncio.sleep(0.05)
        message = {"role": "assistant", "content": f"VERSION {os.getpid()}"}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}
"""
SECTION = {"type": "noting:Noting", "resources": {"GPU": 1}}


def job(folder, name, records=None, **sections):
    path = job_file(
        folder, None, **{"input": f"{name}.jsonl", "output": name, "engine": SECTION} | sections
    )
    lines = map(json.dumps, records or prompts(2))
    (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return path.rename(folder / f"{name}.yaml")


def answer_of(path):
    (text,) = {row["text"] for row in rows_of(path)}
    version, pid = text.split()
    return version, int(pid)


def engines():
    return json.loads(cli("engines", "--json").stdout)


def running_jobs():
    time.sleep(0.25)
    return warm.list_engines()[0].jobs


def test_a_folder_that_others_can_open_is_not_used(tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    (folder / "a.sock").touch()
    folder.chmod(0o755)
    monkeypatch.setenv("BATCHGEN_RUN_DIR", str(folder))
    assert warm.connect(may_start=False) is None and warm.list_engines() == []
    with pytest.raises(UsageError, match="only you can open"):
        warm.connect(may_start=True)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    folder, sockets = tmp_path_factory.mktemp("warm"), tempfile.mkdtemp(dir="/tmp")
    (folder / "noting.py").write_text(ENGINE.replace("VERSION", "one"))
    with mock.patch.dict(os.environ, BATCHGEN_RUN_DIR=sockets, RAY_OVERRIDE_RESOURCES='{"GPU": 1}'):
        try:
            yield folder
        finally:
            warm.stop_idle()
            shutil.rmtree(sockets)


@pytest.fixture(scope="class")
def first(folder):
    """The version and the process of an engine that a preview has left warm."""
    shown = cli("preview", job(folder, "first"), "--keep-warm", 900, "--json").stdout
    version, pid = json.loads(shown)["records"][0]["text"].split()
    return version, int(pid)


@pytest.mark.slow
class TestOneOwner:
    """These go on from one another, from the command that starts the owner to its stop."""

    def test_the_next_command_meets_the_same_engine(self, folder, first):
        cli("submit", second := job(folder, "second", request={"params": {"temperature": 0}}))
        assert answer_of(second) == first
        (engine,) = engines()
        assert (engine["model"], engine["gpus"], engine["jobs"]) == ("m", 1, [])
        assert engine["until"]

    def test_a_command_that_is_stopped_stops_only_its_own_job(self, folder, first):
        (folder / "gate").touch()
        names = ("interrupted", "killed", "lives")
        paths = [job(folder, name, prompts(2, "held")) for name in names]
        interrupted, killed, lives = (start_cli("submit", path) for path in paths)
        wait_for(lambda: len(running_jobs()) == 3)
        interrupted.send_signal(signal.SIGINT)
        finish(interrupted, 130)
        wait_for(lambda: sorted(running_jobs()) == ["killed", "lives"])
        killed.kill()
        finish(killed, -signal.SIGKILL)
        wait_for(lambda: running_jobs() == ["lives"])
        (folder / "gate").unlink()
        finish(lives)
        assert answer_of(paths[2]) == first
        for path in paths[:2]:
            assert (batchgen.status(path).state, rows_of(path)) == ("interrupted", [])

    def test_each_job_has_its_own_aws_keys(self, folder, first, minio, bucket):
        storage_for(bucket, minio).put(f"{bucket}/in.jsonl", b'{"prompt": "a"}')
        options = {"storage_options": {"endpoint_url": minio["endpoint_url"]}}
        places = {
            "input": {"path": f"{bucket}/in.jsonl"} | options,
            "output": {"path": f"{bucket}/out"} | options,
        }
        keys = {"AWS_ACCESS_KEY_ID": minio["key"], "AWS_SECRET_ACCESS_KEY": minio["secret"]}
        cli("submit", path := job(folder, "bucket", **places), env=os.environ | keys)
        assert answer_of(batchgen.load_job(path, {"output.storage_options": minio})) == first

    def test_changed_code_gets_the_gpu_of_the_stale_engine(self, folder, first):
        (folder / "noting.py").write_text(ENGINE.replace("VERSION", "second"))
        (folder / "gate").touch()
        path, logs = job(folder, "changed", prompts(2, "held")), folder / "logs"
        environment = os.environ | {"BATCHGEN_LOG_DIR": str(logs)}
        command = start_cli("submit", path, "--keep-warm", 900, env=environment)
        wait_for(lambda: any("Loading" in log.read_text() for log in logs.glob("*")), 120)
        (folder / "gate").unlink()
        finish(command)
        version, pid = answer_of(path)
        assert version == "second" and (folder / "stopped").read_text() == str(first[1])
        assert f"Loading {pid}" in cli("logs", path).stdout
        assert len(warm.list_engines()) == 1

    def test_stopping_leaves_nothing(self, folder, first):
        owner = psutil.Process(warm.list_engines()[0].owner_pid)
        family = [owner, *owner.children(recursive=True)]
        cli("engines", "--stop")
        assert not any(map(is_alive, family)) and warm.list_engines() == []


@pytest.mark.slow
def test_a_killed_owner_leaves_nothing_and_its_command_says_so(tmp_path, shared_ray):
    (tmp_path / "noting.py").write_text(ENGINE)
    (tmp_path / "gate").touch()
    path = job(tmp_path, "held", prompts(2, "held"), engine={"type": "noting:Noting"})
    command = start_cli("submit", path)
    wait_for((tmp_path / "held/summary.json").exists)
    wait_for(lambda: time.sleep(0.25) or any(r.in_flight for r in batchgen.status(path).replicas))
    owner = psutil.Process(warm.list_engines()[0].owner_pid)
    family = owner.children(recursive=True)
    owner.kill()
    assert "keeps the engines warm has ended" in finish(command, 1).stderr
    wait_for(lambda: not any(map(is_alive, family)), 60)
    assert warm.list_engines() == []
