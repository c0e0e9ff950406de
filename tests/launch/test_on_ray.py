"""What signals and kills do where the command has Ray's processes around it."""

import json
import os
import signal
import sys

import psutil
import pytest

import batchgen
from batchgen.state import lease
from tests.support import server as server_program
from tests.support.allowance import IN_FLIGHT, Allowance, client_of, until_saved
from tests.support.in_process import typed
from tests.support.jobs import (
    ON_RAY,
    assert_each_once,
    assert_gone,
    cli,
    family_of,
    finish,
    job_file,
    prompts,
    start_cli,
    wait_for,
)

pytestmark = pytest.mark.slow

RECORDS = prompts(100)
ANSWERS = 20  # that a run gets before it is stopped


def replica_of(job):
    def working():
        replicas = batchgen.status(job).replicas
        return [one for one in replicas if one.records and psutil.pid_exists(one.pid)]

    return psutil.Process(wait_for(working, pause_s=0.5)[0].pid)


def test_a_job_goes_to_a_private_ray_and_back_and_ctrl_c_ends_that_ray(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("KEY", "sk-hush-hush")
    engine = client_of(server, api_key_env="KEY")
    allowance = Allowance(server)
    for settings in ({}, ON_RAY):
        job = job_file(tmp_path, RECORDS, engine=engine | settings)
        allowance.grant(ANSWERS)
        driver = start_cli("submit", job, start_new_session=True)
        allowance.until_spent(driver)
        family = family_of(driver)
        assert any(process.name() == "raylet" for process in family) == bool(settings)
        assert server.headers["Authorization"] == "Bearer sk-hush-hush"
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal sends it
        assert "Traceback" not in finish(driver, 130).stderr
        assert_gone(family)
        assert batchgen.status(job).exit_code == 130
    log = typed("logs", job)
    assert "records, starting" in log and "hush-hush" not in log

    allowance.grant()
    typed("submit", job_file(tmp_path, engine=engine))
    assert_each_once(job, RECORDS)
    assert server.seen.total() == len(RECORDS) + 2 * IN_FLIGHT


def test_the_private_ray_listens_on_loopback_and_nothing_outlives_a_kill(tmp_path):
    command = [sys.executable, server_program.__file__, "--port", "{port}", "--delay", "0.5"]
    engine = {"type": "openai", "command": command, "max_concurrency": 1}
    job = job_file(tmp_path, prompts(2000), engine=engine)
    environment = os.environ | {"RAY_ADDRESS": "127.0.0.1:9"}
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    started = json.loads(cli("submit", job, "--detach", "--json", env=environment).stdout)
    driver = psutil.Process(started["pid"])
    try:
        replica_of(job)
        family = [driver, *family_of(driver)]
        assert any(server_program.__file__ in process.cmdline() for process in family)
        sockets = [s for process in family for s in process.net_connections()]
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}
        # What keeps Ray from asking the cloud metadata addresses.
        raylet = next(process for process in family if process.name() == "raylet")
        assert raylet.environ()["HOME"] != os.environ["HOME"]
        assert os.path.exists(raylet.environ()["HOME"] + "/ray_bootstrap_config.yaml")
        commands = " ".join(word for process in family for word in process.cmdline()[:3])
        assert "ray::Dispatcher" in commands
        for spared in ("/monitor.py", "/dashboard.py", "StatsActor", "AutoscalingCoordinator"):
            assert spared not in commands
    finally:
        driver.kill()
    assert_gone(family)
    assert batchgen.status(job).state == "interrupted"


def test_a_killed_actor_is_restarted_and_that_of_a_frozen_driver_ends_itself(
    tmp_path, server, cluster, monkeypatch
):
    job = job_file(tmp_path, RECORDS, engine=client_of(server))
    allowance = Allowance(server)
    allowance.grant(ANSWERS)
    driver = cluster.submit(job)
    allowance.until_spent(driver)
    until_saved(driver, job, ANSWERS)
    killed = replica_of(job)
    allowance.grant(ANSWERS)
    killed.kill()
    allowance.until_spent(driver)
    until_saved(driver, job, 2 * ANSWERS)
    assert_gone([killed])
    wait_for(lambda: batchgen.status(job).engine_restarts == 1, pause_s=0.5)

    replica = replica_of(job)
    driver.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(lease, "SILENCE_S", 0.1)
    allowance.grant()
    typed("submit", job)
    assert_gone([replica])
    driver.send_signal(signal.SIGCONT)
    assert "newer run" in finish(driver, 4).stderr
    assert_each_once(job, RECORDS)
    assert batchgen.status(job).state == "succeeded"
    assert server.seen.total() == len(RECORDS) + 2 * IN_FLIGHT
