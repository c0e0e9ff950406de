"""The real command on its private Ray, with real signals."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

import batchgen
from tests.support import server as server_program
from tests.support.jobs import (
    assert_each_once,
    cli,
    finish,
    is_alive,
    job_file,
    prompts,
    start_cli,
    wait_for,
)

pytestmark = pytest.mark.slow

RECORDS = prompts(2500)
IN_FLIGHT = 16


def slow_job(tmp_path, server, output="out", records=RECORDS):
    server.delay = 0.25
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": IN_FLIGHT}
    return job_file(tmp_path, records, engine=engine, output=output)


def until_more_answers(server, count=60):
    goal = len(server.answered) + count
    wait_for(lambda: len(server.answered) >= goal)


def replica_of(job):
    return wait_for(
        lambda: (
            time.sleep(0.25)
            or [r for r in batchgen.status(job).replicas if r.records and psutil.pid_exists(r.pid)]
        )
    )[0]


def assert_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), 30)


def test_killing_the_driver_and_then_an_actor_repeats_only_seconds_of_work(
    tmp_path, server, minio, bucket
):
    records, output = RECORDS, {"path": f"{bucket}/out", "storage_options": minio}
    job, kills = slow_job(tmp_path, server, output, records), []
    driver = start_cli("submit", job)
    until_more_answers(server, 450)
    family = psutil.Process(driver.pid).children(recursive=True)
    kills.append(time.time())
    driver.kill()
    driver.wait()
    assert_gone(family)
    assert batchgen.status(job).state == "interrupted"

    driver = start_cli("submit", job, "--json")
    until_more_answers(server)
    os.kill(replica_of(job).pid, signal.SIGKILL)
    kills.append(time.time())
    server.delay = 0
    summary = json.loads(finish(driver).stdout)
    assert (summary["state"], summary["engine_restarts"]) == ("succeeded", 1)
    assert_each_once(job, records)
    recent = {prompt for at, prompt in server.answered if any(-1 < kill - at < 5 for kill in kills)}
    repeated = {prompt for prompt, count in server.seen.items() if count > 1}
    assert len(repeated - recent) <= IN_FLIGHT * len(kills)

    sent = len(server.answered)
    cli("submit", job)
    assert len(server.answered) == sent


def test_signals_and_cancel_save_what_is_finished(tmp_path, server):
    job = slow_job(tmp_path, server)
    stops = [(signal.SIGTERM, 143), (signal.SIGINT, 130), (None, 1)]
    for number, code in stops:
        driver = start_cli("submit", job, start_new_session=True)
        until_more_answers(server)
        family = psutil.Process(driver.pid).children(recursive=True)
        if number == signal.SIGINT:
            os.killpg(driver.pid, number)  # as a terminal sends it
        elif number:
            driver.send_signal(number)
        else:
            assert "Cancelled" in cli("cancel", tmp_path / "out").stdout
        assert "Traceback" not in finish(driver, code).stderr
        assert_gone(family)
        assert (batchgen.status(job).state, batchgen.status(job).exit_code) == ("interrupted", code)
    server.delay = 0
    assert batchgen.submit(job).records.ok == len(RECORDS)
    assert_each_once(job, RECORDS)
    assert server.seen.total() - len(RECORDS) <= IN_FLIGHT * len(stops)


def test_of_two_submits_one_runs_and_a_frozen_one_gives_way(tmp_path, server):
    job = slow_job(tmp_path, server)
    both = [start_cli("submit", job) for _ in range(2)]
    loser = wait_for(lambda: [driver for driver in both if driver.poll() is not None])[0]
    assert "Another run holds" in finish(loser, 4).stderr
    (frozen,) = set(both) - {loser}
    until_more_answers(server)
    replica = psutil.Process(replica_of(job).pid)
    frozen.send_signal(signal.SIGSTOP)
    try:
        successor = start_cli("submit", job)
        assert_gone([replica])
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert "newer run" in finish(frozen, 4).stderr
    server.delay = 0
    finish(successor)
    assert_each_once(job, RECORDS)
    assert batchgen.status(job).state == "succeeded"


def test_the_private_ray_listens_on_loopback_and_no_server_outlives_it(tmp_path):
    command = [sys.executable, server_program.__file__, "--port", "{port}", "--delay", "0.5"]
    job = job_file(tmp_path, RECORDS, engine={"type": "openai", "command": command})
    environment = os.environ | {"RAY_ADDRESS": "127.0.0.1:9"}
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    started = json.loads(cli("submit", job, "--detach", "--json", env=environment).stdout)
    replica_of(job)
    family = [driver := psutil.Process(started["pid"]), *driver.children(recursive=True)]
    try:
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
