"""batchgen against llama.cpp's server, with SmolLM2."""

import asyncio
import json
import os
import subprocess
import sys

import aiohttp
import psutil
import pytest

from batchgen.engines import constraint_support
from batchgen.engines.server import Server
from batchgen.requests.choice_forms import AsJsonObject, AsJsonString
from tests.support.in_process import submit
from tests.support.jobs import ROOT, cli, job_file, make_job, rows_of
from tests.support.offline import CHAT_MODEL

pytestmark = pytest.mark.slow

INSTALLED = ROOT / ".tools" / "llama-cpp"
LABELS = ["billing", "delivery", 'something "else"']
QUESTION = {"prompt": "What is the capital of France?"}
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    command = [sys.executable, ROOT / "tests" / "real" / "gguf_model.py", CHAT_MODEL, path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(INSTALLED / "python")}, check=True)
    return path


@pytest.fixture(autouse=True)
def on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{INSTALLED / 'bin'}")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # more would spin when the cores are busy


def command_for(gguf, context=256):
    command = [str(INSTALLED / "bin" / "llama-server"), "--model", str(gguf), "--threads", "1"]
    command += ["--ctx-size", str(2 * context), "--parallel", "2"]
    return [*command, "--host", "127.0.0.1", "--port", "{port}"]


@pytest.fixture(scope="module")
def engine(gguf):
    """One server that runs already, for the tests that are not about `engine.command`."""

    async def wait():
        async with aiohttp.ClientSession() as session:
            await server.wait_until_ready(session, {}, timeout_s=400)

    server = Server(command_for(gguf))
    try:
        asyncio.run(wait())
        yield {"type": "openai", "base_url": f"{server.url}/v1"}
    finally:
        asyncio.run(server.stop())


def test_the_example_job_labels_tickets_and_leaves_no_server(tmp_path, gguf, monkeypatch):
    own_copy = tmp_path / "model.gguf"
    own_copy.symlink_to(gguf)
    monkeypatch.setenv("GGUF", str(own_copy))
    cli("submit", ROOT / "jobs" / "llama-cpp.yaml", "--output", tmp_path / "out")
    rows = rows_of(tmp_path / "out")
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert {row["text"] for row in rows} <= {"billing", "delivery", "other"}
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not any(str(own_copy) in command for command in commands)


def test_a_chat_a_schema_choices_and_a_long_prompt_through_a_command(tmp_path, gguf):
    city = {"type": "string", "enum": ["Paris", "Rome"]}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema["additionalProperties"] = False
    answer_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    records = [
        QUESTION,
        QUESTION | {"params": {"response_format": answer_format, "max_tokens": 40}},
        QUESTION | {"params": {"structured_outputs": {"choice": LABELS[2:]}}},
        {"prompt": "word " * 300},
    ]

    def job_with(context):
        engine = {"type": "openai", "command": command_for(gguf, context)}
        return job_file(tmp_path, engine=engine, request={"params": GREEDY})

    job_file(tmp_path, records)
    printed = cli("submit", job_with(context=256), code=3).stdout
    chat, structured, label, long = rows_of(tmp_path / "out")
    assert "Paris" in chat["text"]
    assert json.loads(structured["text"])["city"] in city["enum"]
    assert (label["status"], label["text"]) == ("ok", LABELS[2])
    assert (long["status"], long["error_code"]) == ("invalid", "context_length")

    assert "engine.command" in printed and "--same-model --invalid" in printed
    cli("retry", job_with(context=512), "--same-model", "--invalid")
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok"] * len(records)


@pytest.mark.parametrize("form", [AsJsonString(), AsJsonObject()])
def test_choices_as_a_schema_give_a_bare_label(tmp_path, engine, monkeypatch, form):
    """It would be sent a grammar, so that is taken away: other servers take only a schema."""
    monkeypatch.setattr(constraint_support, "CHOICE_FORMS", [form])
    request = {"choices": LABELS[2:], "params": GREEDY | {"max_tokens": 4}}
    submit(make_job(tmp_path, [QUESTION], engine=engine, request=request), engine=None)
    (row,) = rows_of(tmp_path / "out")
    assert (row["status"], row["text"]) == ("ok", LABELS[2])


def test_choices_for_a_completion(tmp_path, engine):
    request = {"task": "completion", "choices": LABELS, "params": GREEDY}
    cli("submit", job_file(tmp_path, [QUESTION], engine=engine, request=request))
    (row,) = rows_of(tmp_path / "out")
    assert row["text"] in LABELS


@pytest.mark.parametrize(
    ("settings", "code", "cause"),
    [
        ({"regex": r"\d+"}, 2, "does not enforce a regex"),
        ({"choices": LABELS, "probabilities": True}, 1, "lacks vLLM's /tokenize"),
        ({"task": "likelihood", "continuation": " Paris"}, 1, "lacks vLLM's /tokenize"),
    ],
)
def test_what_it_lacks_is_named_and_fails_no_record(tmp_path, engine, settings, code, cause):
    job = job_file(tmp_path, [QUESTION], engine=engine, request=settings)
    assert cause in cli("submit", job, code=code).stderr
    assert rows_of(tmp_path / "out") == []
