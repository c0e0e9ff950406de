"""`jobs/ray-serve-llm.yaml` against Ray Serve LLM, over vLLM with SmolLM2."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.real.ray_serve_app import CONTEXT, MODEL_ID
from tests.support import dialects
from tests.support.jobs import (
    ROOT,
    assert_gone,
    cli,
    family_of,
    free_port,
    prompts,
    rows_of,
    wait_for,
    write_jsonl,
)
from tests.support.vllm_forks import LIGHT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "jobs" / "ray-serve-llm.yaml"
PYTHON_PATH = [ROOT, ROOT / ".tools" / "ray-serve", ROOT / "tests" / "real" / "ray_serve_site"]
LABELS = ["billing", "delivery"]
SHORT = "request.params.max_tokens=8"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    def is_ready():
        assert process.poll() is None, log.read_text()[-4000:]
        with suppress(OSError), urllib.request.urlopen(f"{address}/models"):
            return True
        return False

    port = free_port()
    address = f"http://127.0.0.1:{port}/v1"
    log = tmp_path_factory.mktemp("ray-serve") / "log"
    environment = {
        **os.environ,
        **LIGHT,
        "PYTHONPATH": os.pathsep.join(map(str, PYTHON_PATH)),
        "TORCH_COMPILE_DISABLE": "1",
        "RAY_worker_niceness": "0",
    }
    command = [sys.executable, "-m", "tests.real.ray_serve_app", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        wait_for(is_ready, timeout=900, pause_s=1)
        yield address
    finally:
        family = family_of(process) if process.poll() is None else []
        process.kill()  # its watcher then ends Ray, and removes Ray's folder
        process.wait()
        assert_gone(family)


@pytest.fixture
def submit(url, tmp_path, monkeypatch):
    """Submits the example with these `--set` options, and returns its rows and what it printed."""
    monkeypatch.setenv("SERVE_URL", url)

    def run(*settings, bodies=None, code=0):
        if bodies:
            write_jsonl(tmp_path / "in.jsonl", [{"body": body} for body in bodies])
            settings += (f"input={tmp_path / 'in.jsonl'}",)
        options = [word for setting in settings for word in ("--set", setting)]
        done = cli("submit", EXAMPLE, "--output", tmp_path / "out", *options, code=code)
        return rows_of(tmp_path / "out"), done.stdout + done.stderr

    return run


def test_the_example_as_it_is(submit):
    rows, _ = submit()
    assert [(row["status"], row["model"]) for row in rows] == [("ok", MODEL_ID)] * 2
    assert all(row["text"] and row["completion_tokens"] for row in rows)


def test_a_schema(submit):
    schema = {"type": "string", "enum": LABELS}
    rows, _ = submit(f"request.json_schema={json.dumps(schema)}")
    assert [json.loads(row["text"]) in LABELS for row in rows] == [True, True]


@pytest.mark.parametrize("setting", [f"choices={json.dumps(LABELS)}", "regex=billing|delivery"])
def test_choices_and_a_regex(submit, setting):
    rows, _ = submit(f"request.{setting}")
    assert [row["text"] in LABELS for row in rows] == [True, True]


def test_a_long_prompt_is_invalid_with_advice_for_a_server(submit):
    rows, printed = submit(SHORT, bodies=["word " * CONTEXT, "Hello"], code=3)
    assert [row["error_code"] for row in rows] == ["context_length", None]
    assert "restart the server with a longer context" in printed
    assert "engine.args" not in printed


def test_a_wrong_model_stops_the_job_and_fails_no_record(submit):
    rows, printed = submit("model=typo", code=1)
    assert rows == []
    assert dialects.RayServe().unknown_model("typo")[1]["detail"] in printed
    assert "Check model.name" in printed


def test_probabilities_name_what_it_lacks(submit):
    settings = (f"request.choices={json.dumps(LABELS)}", "request.probabilities=true")
    rows, printed = submit(*settings, code=1)
    assert rows == [] and "lacks vLLM's /tokenize" in printed


def refusal_of(url):
    body = {"model": MODEL_ID, "prompt": "Hi", "max_tokens": 8, "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
    try:
        urllib.request.urlopen(request).close()
    except urllib.error.HTTPError as error:
        return error.status, error.read().decode()
    return None


def test_overload_costs_no_record_an_attempt(url, submit):
    at_once = 32
    with ThreadPoolExecutor(at_once) as threads:
        refusals = set(threads.map(refusal_of, [url] * at_once))
    assert dialects.RayServe().overloaded() in refusals

    bodies = [record["prompt"] for record in prompts(2 * at_once)]
    rows, _ = submit("request.params.max_tokens=2", bodies=bodies)
    assert [(row["status"], row["attempts"]) for row in rows] == [("ok", 1)] * len(bodies)
