"""Detaching, waiting, the stored log and the webhook."""

import asyncio
import json
import time

import pytest

import batchgen
from batchgen import secrets
from batchgen.launch import notify
from batchgen.launch.commands import Outcome
from batchgen.results import status
from batchgen.run import log_copy
from batchgen.state import lease
from batchgen.state.output import Output
from tests.launch.conftest import PATH
from tests.support.allowance import Allowance
from tests.support.in_process import submit, typed
from tests.support.jobs import cli, free_port, job_file, make_job, prompts, wait_for
from tests.support.server import WARM_UP, error, prompt_of


@pytest.mark.slow
def test_a_detached_job_is_seen_waited_for_logged_and_told_of(
    tmp_path, server, webhook, monkeypatch
):
    monkeypatch.setenv("HOOK", webhook.url)
    monkeypatch.setenv("KEY", "sk-hush-hush")
    server.script = lambda body, _: None if prompt_of(body) == WARM_UP else asyncio.sleep(60)
    engine = {"type": "openai", "base_url": server.url, "api_key_env": "KEY"}
    sections = {"engine": engine, "notify": {"url_env": "HOOK"}, "name": "<!channel>"}
    job, out = job_file(tmp_path, prompts(3), **sections), tmp_path / "out"
    assert batchgen.submit(job, detach=True).state == "running"
    assert batchgen.cancel(out)
    with pytest.raises(batchgen.BatchgenError, match="cancelled"):
        batchgen.wait(out)
    wait_for(lambda: webhook.posts)

    server.script = lambda body, _: (
        error(400, "not sk-hush-hush") if prompt_of(body) == "p1" else None
    )
    allowance = Allowance(server)
    started = cli("submit", job, "--detach", "--set", "retry.max_attempts=2").stdout
    assert f"batchgen wait {job} --set retry.max_attempts=2" in started
    allowance.release()
    assert "2 of 3 ok" in typed("wait", out, code=3)
    wait_for(lambda: len(webhook.posts) == 2)  # the run's last act
    latest, both = typed("logs", out), typed("logs", out, "--all")
    assert "records, starting" in latest and "cancelled" not in latest and "cancelled" in both

    webhook.status = 500
    done = cli("submit", job, code=3)
    assert "The webhook was not notified. It answered HTTP 500." in done.stderr
    assert typed("logs", out) == latest
    assert [post["exit_code"] for post in webhook.posts] == [1, 3, 3]
    assert "&lt;!channel&gt;: completed with errors" in webhook.posts[1]["text"]
    stored = "".join(f.read_text(errors="replace") for f in out.rglob("*") if f.is_file())
    shown = stored + done.stderr + json.dumps(webhook.posts)
    assert "hush-hush" not in shown and "very-secret" not in shown


def test_a_webhook_that_is_not_set_is_a_mistake_and_one_is_told_of_other_mistakes(
    tmp_path, webhook, monkeypatch
):
    job = job_file(tmp_path, notify={"url_env": "HOOK"})
    assert "notify.url_env names is not set" in typed("submit", job, code=2)
    monkeypatch.setenv("HOOK", webhook.url)
    typed("submit", job, code=2)
    assert "No input files" in webhook.posts[0]["text"]


def test_a_webhook_that_is_down_or_silent_is_a_warning(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr("batchgen.launch.webhook.PATIENCE_S", 0.2)
    webhook.delay = 1
    for url in (webhook.url, f"http://127.0.0.1:{free_port()}{PATH}", f"http://127.0.0.1:x{PATH}"):
        warning = notify.notify(url, make_job(tmp_path), Outcome())
        assert "was not notified" in warning and "secret" not in warning


def test_waiting_for_a_run_that_died_elsewhere_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "PRESUMED_DEAD_S", 0.3)
    submit(job := make_job(tmp_path, prompts(2)))
    output = Output.open(job.output)
    running = batchgen.status(job).model_copy(update={"state": "running", "exit_code": None})
    output.storage.put(output.summary, running.to_json().encode())
    # Its clock was a day ahead.
    holder = lease.Holder(2, "token", "elsewhere", 1, "", time.time() + 86_400)
    output.create_once(f"{output.leases}/00000002.json", holder)
    with pytest.raises(batchgen.BatchgenError, match="ended without a word"):
        batchgen.wait(job)


def test_the_stored_log_hides_secrets_and_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(log_copy, "_MAX_PIECE_BYTES", 100)
    secrets.remember("sk-printed-by-a-worker", secret=True)
    submit(job := make_job(tmp_path, prompts(1)))
    output, log = Output.open(job.output), tmp_path / "log"
    log.write_text("noise\n" * 1000 + "key sk-printed-by-a-worker\n")
    with pytest.raises(batchgen.UsageError), log_copy.LogCopy(output, 7, log):
        raise batchgen.UsageError("The cause.")
    text = "".join(log_copy.read_logs(output))
    assert text.endswith("key ***\nThe cause.\n") and "left out" in text and len(text) < 200
