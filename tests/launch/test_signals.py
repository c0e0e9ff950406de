"""A signal stops the job even if it comes at an awkward moment."""

import json
import os
import signal
import subprocess
import sys

import pytest

import batchgen
from tests.support.chains import step_file
from tests.support.jobs import finish, job_file, prompts, start_cli, wait_for, write_jsonl

pytestmark = pytest.mark.slow

# Python discards what a finalizer raises, and HTTP clients run one after each request.
SIGNALLED_IN_A_FINALIZER = """
import builtins, signal, sys
from batchgen.cli.main import main

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def print_and_signal(*values, words=sys.argv.pop(1), real=print, **options):
    real(*values, **options)
    if words in str(values):
        Garbage()

builtins.print = print_and_signal
main()
"""


def submit_and_signal_on(words, *arguments, **options):
    command = [sys.executable, "-c", SIGNALLED_IN_A_FINALIZER, words, "submit", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@pytest.fixture
def job(tmp_path, server):
    server.delay = 0.25
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 4}
    return job_file(tmp_path, prompts(800), engine=engine, name="signalled")


def test_one_that_python_discards_stops_the_driver(job):
    done = submit_and_signal_on("/800 records", job)
    assert done.returncode == 143, done.stderr
    assert (batchgen.status(job).state, batchgen.status(job).exit_code) == ("interrupted", 143)


def test_one_that_python_discards_stops_the_ray_job(job, cluster):
    done = submit_and_signal_on("Submitted", job, "--address", cluster.url, env=cluster.environment)
    assert done.returncode == 143, done.stderr
    ours = [
        one["status"]
        for one in cluster.get("/api/jobs/")
        if (one["metadata"] or {}).get("job_name") == "signalled"
    ]
    assert ours == ["STOPPED"]


def test_one_that_comes_while_a_webhook_is_told_stops_the_chain(tmp_path, server, webhook):
    engine = {"type": "openai", "base_url": server.url}
    write_jsonl(tmp_path / "in/a.jsonl", prompts(3))
    first = step_file(tmp_path, "first", "in", "{{ prompt }}", engine=engine)
    first.write_text(first.read_text() + "notify: {url_env: HOOK}\n")
    second = step_file(tmp_path, "second", "first", "{{ text }}", engine=engine)
    webhook.delay = 3
    process = start_cli("submit", first, second, "--json", env=os.environ | {"HOOK": webhook.url})
    wait_for(lambda: webhook.posts or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    result = json.loads(finish(process, 143).stdout)
    assert [step["state"] for step in result["steps"]] == ["succeeded"]
    assert not (tmp_path / "second").exists()
