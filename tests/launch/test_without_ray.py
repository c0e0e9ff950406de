"""A small job on one server runs in the command's own process."""

import os
import signal
import threading

import pytest

import batchgen
from batchgen import signals
from batchgen.errors import Stopped
from batchgen.launch import session
from batchgen.launch.session import Session
from batchgen.run.run import RunOptions, run_job
from batchgen.state.output import Output
from tests.support.allowance import client_of
from tests.support.chains import step_file
from tests.support.in_process import Echo, submit
from tests.support.jobs import (
    ON_RAY,
    assert_each_once,
    cli,
    make_job,
    prompts,
    rows_of,
    write_jsonl,
)
from tests.support.server import error, prompt_of


class RayStarted(Exception):
    pass


def needs_ray(job, monkeypatch, address=None):
    def start_ray(self):
        raise RayStarted

    monkeypatch.setattr(Session, "_start_ray", start_ray)
    try:
        run_job(job, RunOptions(), Output.open(job.output), Session(address), lambda summary: None)
    except RayStarted:
        return True
    return False


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"replicas": 1}, False),
        ({"replicas": 2}, True),
        (ON_RAY, True),
        ({"type": "tests.support.engines:Repeating"}, True),
        ({"base_url": None, "command": ["true"]}, True),
    ],
)
def test_only_one_client_of_a_server_needs_no_ray(
    tmp_path, server, monkeypatch, settings, expected
):
    job = make_job(tmp_path, prompts(3), engine=client_of(server, **settings))
    assert needs_ray(job, monkeypatch) == expected


def test_a_cluster_and_a_large_input_get_ray_and_a_small_addition_does_not(
    tmp_path, server, monkeypatch
):
    job = make_job(tmp_path, prompts(50), engine=client_of(server))
    assert needs_ray(job, monkeypatch, address="auto")
    with monkeypatch.context() as smaller:
        smaller.setattr(session, "SMALL_INPUT_BYTES", 500)
        assert needs_ray(job, smaller)
    assert not needs_ray(job, monkeypatch)
    monkeypatch.setattr(session, "SMALL_INPUT_BYTES", 500)
    write_jsonl(tmp_path / "in/b.jsonl", added := prompts(3, "new"))
    assert not needs_ray(job, monkeypatch)
    assert_each_once(job, prompts(50) + added)


@pytest.mark.slow
def test_a_preview_a_chain_and_a_retry_import_no_ray(tmp_path, server):
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    options = {"env": os.environ | {"PYTHONPATH": paths}}
    write_jsonl(tmp_path / "in/a.jsonl", prompts(3))
    first = step_file(tmp_path, "write", "in", "{{ prompt }}", engine=client_of(server))
    second = step_file(tmp_path, "judge", "write", "J {{ text }}", engine=client_of(server))
    assert "re: p2" in cli("preview", first, **options).stdout

    server.script = lambda body, tries: prompt_of(body) == "J re: p1" and error(500, "not now")
    cli("submit", first, second, **options)
    assert [row["status"] for row in rows_of(second)] == ["ok", "failed", "ok"]
    server.script = lambda body, tries: None
    cli("retry", second, **options)
    assert [row["text"] for row in rows_of(second)] == [f"re: J re: p{n}" for n in range(3)]


@pytest.mark.slow
def test_a_signal_ends_a_run_whose_event_loop_is_blocked(tmp_path):
    unblocked, has_ended = threading.Event(), threading.Event()

    class Blocking(Echo):
        async def send(self, request):
            if prompt_of(request.body) == "p0":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                unblocked.wait(120)
                has_ended.set()
            return await super().send(request)

    def stop(number, frame):
        raise Stopped(signal.SIGTERM)

    job = make_job(tmp_path, prompts(1))
    usual = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(Stopped):
            submit(job, Blocking)
        assert not has_ended.is_set()
    finally:
        unblocked.set()
        signal.signal(signal.SIGUSR1, usual)
    assert batchgen.status(job).exit_code == 143


@pytest.mark.parametrize(("reason", "code"), [(None, 143), ("Every node has gone.", 1)])
def test_the_summary_names_a_signal_that_ray_turned_into_ctrl_c(
    tmp_path, monkeypatch, reason, code
):
    def as_in_a_call_to_ray(summary):
        if summary.state == "running":
            monkeypatch.setattr(signals, "received", signal.SIGTERM)
            monkeypatch.setattr(signals, "_reason", reason)
            raise KeyboardInterrupt

    job = make_job(tmp_path, prompts(1))
    with pytest.raises(KeyboardInterrupt):
        submit(job, show=as_in_a_call_to_ray)
    summary = batchgen.status(job)
    assert (summary.state, summary.exit_code) == ("interrupted", code)
    assert summary.error.startswith(reason or "Stopped")
